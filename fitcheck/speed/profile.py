"""What `fitcheck calibrate` found out about this machine."""

import os
from pathlib import Path

import msgspec
import platformdirs

from fitcheck.errors import BadInputError
from fitcheck.saved import current_format, read_saved, write_saved
from fitcheck.speed.hardware import Hardware


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    format: int = current_format("profile")
    label: str  # "measured", or "measured, host share" where there was no real card
    date: str
    cpu: str
    hardware: Hardware


def profile_path() -> Path:
    named = os.environ.get("FITCHECK_PROFILE")
    return Path(named) if named else platformdirs.user_config_path("fitcheck") / "profile.json"


def save_profile(profile: Profile, path: Path) -> None:
    write_saved(path, msgspec.json.format(msgspec.json.encode(profile)))


def load_profile(path: Path) -> Profile | None:
    try:
        return read_saved(path, "profile", Profile)
    except FileNotFoundError:
        return None
    except BadInputError as error:
        raise BadInputError(f"{error}; run `fitcheck calibrate` again, or delete it") from error
