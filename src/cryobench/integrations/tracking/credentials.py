"""Whether wandb can sign in. Only wandb knows where it keeps a key, and it is asked in a process of
its own, since it may prompt or hang."""

import os
import subprocess
import sys
from pathlib import Path

from cryobench.core.errors import SettingsError

NO_KEY = "there is no API key; run `wandb login`, or set WANDB_API_KEY"


def environment(root: Path) -> dict[str, str]:
    """For a process that imports wandb. Unless silent, it asks the server whose key it found."""
    defaults = {"WANDB_DIR": str(root), "WANDB_ERROR_REPORTING": "false"}
    return defaults | dict(os.environ) | {"WANDB_SILENT": "true"}


def require_key() -> None:
    """Neither prompts nor connects."""
    import wandb

    if not wandb.login(prompt=False, verify=False):
        raise SettingsError(NO_KEY)


def without_key(text: str) -> str:
    key = os.environ.get("WANDB_API_KEY")
    return text.replace(key, "***") if key else text


def sign_in(root: Path, seconds: float) -> str:
    """Return the address of the server that accepts the credentials, or raise with the reason."""
    try:
        asked = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
            env=environment(root),
        )
    except subprocess.TimeoutExpired:
        raise SettingsError(f"W&B gave no answer in {seconds:g} s") from None
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2] or "no reason was given"
        raise SettingsError(without_key(reason))
    return asked.stdout.strip()


def main() -> None:
    import wandb

    try:
        require_key()
        api = wandb.Api()
        _ = api.viewer
    except (SettingsError, wandb.Error) as error:
        sys.exit(" ".join(str(error).split()))
    print(api.settings["base_url"])


if __name__ == "__main__":
    main()
