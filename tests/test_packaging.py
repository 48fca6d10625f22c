import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_holds_every_module_the_bundled_agents_and_the_type_markers(tmp_path):
    source = tmp_path / "source"
    for package in ("actors", "anvil"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("README.rst", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/anvil_acp-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == expected
    assert {"anvil/py.typed", "anvil/catalog/bundled/explore.md"} < expected
