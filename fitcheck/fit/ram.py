"""What a placement asks of the machine's RAM, once one chat has grown long."""

from dataclasses import dataclass
from typing import Self

from fitcheck.base.units import GIB, MIB
from fitcheck.engine import HOST, Inspection
from fitcheck.engine.results import size_bytes
from fitcheck.fit.request import Request
from fitcheck.flags.command_line import CommandLine
from fitcheck.programs import builds

SYSTEM_BYTES = 2 * GIB  # assumed: the system, a desktop and the server's own process
_PROCESS_BYTES = 512 * MIB  # assumed: the part of that within a container's or a service's limit
_DEFAULT_PROMPT_CACHE_MIB, _DEFAULT_CHECKPOINTS = 8192, 32  # llama-server's
_AMPLE_CHECKPOINTS = 8  # a turn makes two or three, so these still cover the last few turns


@dataclass(frozen=True)
class RamUse:
    installed_bytes: int
    load_bytes: int  # with a projector that stays in RAM
    shared_bytes: int  # what integrated GPUs take
    parked_bytes: int  # with lending, the recurrent state of chats that wait for another
    checkpoint_bytes: int  # of each copy that the server keeps of a sliding window or a state
    checkpoints: int
    prompt_cache_bytes: int  # once it is full: the server keeps past chats there
    pinned_bytes: int = 0  # the part of the load that cannot be paged out
    is_limited: bool = False  # `installed_bytes` is only what its launcher allows it

    @classmethod
    def of(cls, request: Request, loaded: Inspection) -> Self:
        integrated = (card for card in loaded.cards if card.name in request.rig.integrated)
        limit_mib = int(request.line.value("--cache-ram") or _DEFAULT_PROMPT_CACHE_MIB)
        checkpoints = int(request.line.value("--ctx-checkpoints") or _DEFAULT_CHECKPOINTS)
        is_stock = request.rig.can_lend is False
        ram_bytes, limit_bytes = request.rig.ram_bytes, request.rig.ram_limit_bytes
        if limit_bytes and limit_bytes - _PROCESS_BYTES >= ram_bytes - SYSTEM_BYTES:
            limit_bytes = None
        return cls(
            installed_bytes=limit_bytes or ram_bytes,
            is_limited=bool(limit_bytes),
            load_bytes=loaded.host.total_bytes,
            shared_bytes=sum(card.total_bytes for card in integrated),
            parked_bytes=_parked_bytes(request, loaded),
            checkpoint_bytes=loaded.checkpoint_bytes,
            checkpoints=max(0, checkpoints) if loaded.checkpoint_bytes else 0,
            prompt_cache_bytes=MIB * (_DEFAULT_PROMPT_CACHE_MIB if limit_mib < 0 else limit_mib),
            pinned_bytes=loaded.pinning.always_bytes if is_stock else pinned_bytes(request, loaded),
        )

    @property
    def parts_bytes(self) -> dict[str, int]:
        """By what each is, for people."""
        checkpoints = f"one chat's {self.checkpoints} context checkpoints (--ctx-checkpoints)"
        return {
            "the load": self.load_bytes - self.pinned_bytes,
            "its pinned weights (--load-mode)": self.pinned_bytes,
            "the integrated GPU": self.shared_bytes,
            "the system, as assumed": 0 if self.is_limited else SYSTEM_BYTES,
            "the server's process, as assumed": _PROCESS_BYTES if self.is_limited else 0,
            "the state of waiting chats": self.parked_bytes,
            checkpoints: self.checkpoints * self.checkpoint_bytes,
            "the server's prompt cache (--cache-ram)": self.prompt_cache_bytes,
        }

    @property
    def total_bytes(self) -> int:
        return sum(self.parts_bytes.values())

    @property
    def excess_bytes(self) -> int:
        return max(0, self.total_bytes - self.installed_bytes)

    @property
    def further_chat_bytes(self) -> int:
        """What each further slot adds while it is in use."""
        return self.checkpoints * self.checkpoint_bytes

    @property
    def cache_bytes(self) -> int:
        """The part that flags can shrink to nothing."""
        return self.checkpoints * self.checkpoint_bytes + self.prompt_cache_bytes

    @property
    def left_bytes(self) -> int:
        """For the checkpoints and the prompt cache. Negative where no flag can make room."""
        return self.installed_bytes - self.total_bytes + self.cache_bytes

    @property
    def flags(self) -> list[str]:
        """Those that keep it within the RAM, where that is needed and possible.

        Checkpoints give way first, down to a few. Then the prompt cache does, and then the rest.
        """
        if not self.excess_bytes or self.left_bytes < 0:
            return []
        checkpoints = self.checkpoints
        if self.checkpoint_bytes:
            beside_cache = (self.left_bytes - self.prompt_cache_bytes) // self.checkpoint_bytes
            most = self.left_bytes // self.checkpoint_bytes
            checkpoints = min(checkpoints, most, max(beside_cache, _AMPLE_CHECKPOINTS))
        cache_bytes = self.left_bytes - checkpoints * self.checkpoint_bytes
        flags = ["--ctx-checkpoints", str(checkpoints)] if checkpoints < self.checkpoints else []
        if cache_bytes < self.prompt_cache_bytes:
            flags += ["--cache-ram", str(cache_bytes // MIB)]
        return flags


def pinned_bytes(request: Request, loaded: Inspection) -> int:
    """The host's weights that a patched build pins."""
    rig, pinning = request.rig, loaded.pinning
    is_windows = rig.bin_dir is not None and builds.is_windows(rig.bin_dir)
    if is_windows or request.line.has("--numa"):
        return pinning.always_bytes
    is_this_machine = rig.devices or rig.stated.host_ram is None
    return pinning.here_bytes if is_this_machine else pinning.with_ram(rig.ram_bytes)


def keeps_idle_chats(line: CommandLine) -> bool:
    """By default, the next request sends them from their slots to the prompt cache."""
    return line.value("--cache-ram") == "0" or line.is_off("--cache-idle-slots")


def _parked_bytes(request: Request, loaded: Inspection) -> int:
    """The recurrent state of the idle slots that hold a chat, if the build may lend its room."""
    has_borrowers = any(t.device == HOST and t.role == "layer" for t in loaded.tensors)
    may_lend = request.rig.can_lend is not False and request.settings.kv_lend != "off"
    if not (has_borrowers and may_lend and loaded.slots > 1):
        return 0
    state = (t for t in loaded.tensors if t.role == "state" and t.device != HOST)
    waiting = loaded.slots - 1 if keeps_idle_chats(request.line) else 1
    return waiting * (size_bytes(state) // loaded.slots)
