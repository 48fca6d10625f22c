"""The files and folders whose content runs code on this machine, or steers Git or an agent. Pure."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anvil.core.held import unheld

FOLDERS = (".git", ".claude", ".agents", ".ssh", ".husky", ".githooks", ".lefthook", ".devcontainer", ".idea")
_FILES = """
    .mcp.json .claude.json .envrc .mise.toml mise.toml .gitconfig .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs
    .pre-commit-config.yaml .pre-commit-config.yml .overcommit.yml .huskyrc .huskyrc.json .huskyrc.js
    lefthook.yml lefthook.yaml .lefthook.yml .lefthook.yaml lefthook-local.yml .simple-git-hooks.json
    .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .kshrc .cshrc .tcshrc .login
    .zshrc .zshenv .zprofile .zlogin .zlogout .xinitrc .xprofile .vimrc .exrc .nvim.lua
    .dir-locals.el .gdbinit
    .vscode/tasks.json .vscode/launch.json .vscode/settings.json .vscode/mcp.json
    .zed/tasks.json .zed/settings.json .cursor/mcp.json .cursor/hooks.json .cargo/config.toml .cargo/config
    .config/fish .config/git .config/direnv .config/autostart .config/systemd library/launchagents
"""
PATHS = (*FOLDERS, *_FILES.split())  # In lower case. Each counts at any depth, with all that is below it.
_KNOWN = frozenset(PATHS)


def is_protected_name(parts: Sequence[str]) -> bool:
    """A file named ``HEAD`` counts too: it turns its folder into a repository that Git would obey."""
    parts = list(map(unheld, parts))
    names = [part.casefold() for part in parts]
    pairs = map("/".join, itertools.pairwise(names))
    if not names or not _KNOWN.isdisjoint((*names, *pairs)):
        return bool(names)
    return parts[-1] == "HEAD" or names[-1].endswith(".code-workspace")
