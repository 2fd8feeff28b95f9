"""The hook that PyInstaller finds through this package's entry point."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
