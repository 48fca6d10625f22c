import ast
import configparser
import importlib.metadata
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
DEVELOPMENT = ("test", "bench", "lint")
USED_UNIMPORTED = {"brokk-bifrost", "lxml"}  # A program, and a parser that is chosen by name.


def test_a_wheel_holds_every_module_the_bundled_agents_and_the_type_markers(tmp_path):
    source = tmp_path / "source"
    for package in ("actors", "anvil"):
        shutil.copytree(ROOT / package, source / package, True, shutil.ignore_patterns("__pycache__"))
    files = (str(path.relative_to(source)) for path in source.glob("a*/**/*") if path.is_file())
    expected = {name if name.startswith("anvil/") else f"anvil/{name}" for name in files}
    for name in ("README.rst", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = source.glob("dist/anvil_acp-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == expected
    assert {"anvil/py.typed", "anvil/catalog/bundled/explore.md", "anvil/actors/messages.py"} < expected


def test_a_script_may_have_an_actors_module_of_its_own(tmp_path):
    (tmp_path / "actors.py").write_text("MINE = 7")
    (tmp_path / "script.py").write_text("import actors, anvil; print(actors.MINE, anvil.Runtime.__name__)")
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "7 Runtime\n"


def imported_modules():
    for path in (*ROOT.glob("anvil/**/*.py"), *ROOT.glob("actors/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_import_is_declared_none_is_private_and_nothing_is_declared_in_vain():
    def normal(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-").replace(".", "-")

    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = (text for name, text in config["options.extras_require"].items() if name not in DEVELOPMENT)
    declared = set(map(normal, "\n".join((config["options"]["install_requires"], *extras)).split()))
    distributions = importlib.metadata.packages_distributions()
    used = set(USED_UNIMPORTED)
    for module in set(imported_modules()):
        top = module.partition(".")[0]
        if top not in ("anvil", *sys.stdlib_module_names):
            providers = set(map(normal, distributions.get(top, [top])))
            assert declared & providers, module
            assert "._" not in module
            used |= providers
    assert declared <= used
