"""Where keys and tokens are usually kept, in files and in the environment. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from anvil.config.app_dirs import home_folder
from anvil.core.redaction import looks_secret

_IN_HOME = """
    .ssh .gnupg .netrc .git-credentials .pgpass .my.cnf .password-store .pki .vault-token
    .aws .azure .kube .docker .oci .terraform.d/credentials.tfrc.json .s3cfg .boto
    .npmrc .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml
    .gradle/gradle.properties .huggingface/token .kaggle .claude.json .claude/.credentials.json .codex .gemini
    .mozilla .thunderbird
"""
_IN_XDG_FOLDERS = {
    ("XDG_CONFIG_HOME", ".config"): """
        gh hub glab-cli git/credentials gcloud doctl rclone sops op github-copilot containers/auth.json
        pypoetry/auth.toml google-chrome chromium BraveSoftware microsoft-edge
    """,
    ("XDG_DATA_HOME", ".local/share"): "keyrings kwalletd python_keyring uv/credentials",
    ("XDG_CACHE_HOME", ".cache"): "huggingface/token huggingface/stored_tokens",
}
_OF_THE_SYSTEM = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private"
_NAMING_A_FILE = """
    GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE KUBECONFIG
    GNUPGHOME DOCKER_CONFIG GH_CONFIG_DIR NETRC PGPASSFILE HF_TOKEN_PATH
"""

# They lead to what the sandbox does not have: the desktop, the network, and the host's temporary folders.
_USELESS = re.compile(
    r"DISPLAY|WAYLAND_DISPLAY|DBUS_\w+|XDG_RUNTIME_DIR|TMP|TEMP|TMPDIR|(HTTPS?|ALL)_PROXY", re.IGNORECASE
)


def xdg_folder(environ: Mapping[str, str], variable: str, usual: str) -> Path:
    return Path(environ.get(variable) or Path(environ.get("HOME") or home_folder() or "/", usual))


def secret_places(environ: Mapping[str, str]) -> list[Path]:
    """They need not exist."""
    places = [Path(environ.get("HOME") or home_folder() or "/", name) for name in _IN_HOME.split()]
    for folder, names in _IN_XDG_FOLDERS.items():
        places += [xdg_folder(environ, *folder) / name for name in names.split()]
    named = (name for variable in _NAMING_A_FILE.split() for name in environ.get(variable, "").split(":"))
    return places + [Path(name) for name in (*_OF_THE_SYSTEM.split(), *named) if name.startswith("/")]


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in environ.items()
        if not (_USELESS.fullmatch(name) or looks_secret(name, value))
    }
    for name in environ.keys() - kept.keys():
        if name.startswith("GIT_CONFIG_VALUE_"):  # Git fails on a gap in these.
            kept[name] = ""
    return kept
