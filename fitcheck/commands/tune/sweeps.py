"""The arms of `fitcheck tune`. Each sweep varies one setting, and its first arm changes nothing."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import psutil
from msgspec.structs import replace

from fitcheck.base.errors import BadInputError
from fitcheck.base.units import MIB
from fitcheck.engine.pool import usable_cores
from fitcheck.fit.moves import Weights
from fitcheck.fit.request import Request
from fitcheck.flags.table import DEFAULT_BATCH, DEFAULT_UBATCH, PLACEMENT_FLAGS
from fitcheck.timing.arms import trial_arm
from fitcheck.timing.results import Arm, Sweep, TunedSetting

YOURS, TUNED = "yours", "tuned"

_SMALLEST_UBATCH = 256
# Around the fewest layers that fit. More only win where a driver spills or runs out.
_EXTRA_LAYERS = (-1, 0, 1, 2, 4)


@dataclass
class Sweeps:
    given: Request
    depth: int
    prompt_tokens: int

    def __post_init__(self) -> None:
        self._request = self.given.without(*PLACEMENT_FLAGS)
        if self._request.settings.user_placed:
            raise BadInputError("llama.cpp's config.ini fixes the placement; pass that as flags")
        self._weights = Weights.of(self._request)
        ubatch = int(self.given.line.value("-ub") or 0) or DEFAULT_UBATCH
        self.first = TunedSetting("placement", None, self.given.settings.threads, ubatch)

    @property
    def has_experts(self) -> bool:
        return self._weights.loaded.experts > 0

    def arms(self, sweep: Sweep, best: TunedSetting) -> list[Arm]:
        """The arms that follow from the best setting so far."""
        best = replace(best, sweep=sweep)
        if sweep == "confirmation":
            return self._confirmation(best)
        vary = {"placement": self._placements, "threads": self._threads, "ubatch": self._ubatches}
        return [self._arm(self._name(each), each) for each in dict.fromkeys(vary[sweep](best))]

    def _placements(self, best: TunedSetting) -> list[TunedSetting]:
        if (fewest := self._fewest_layers(best)) is None:
            return [best]
        counts = [fewest + n for n in _EXTRA_LAYERS if 0 <= fewest + n <= len(self._layers)]
        # Where the model fits whole, --fit gives the same as a count of 0.
        return [*([best] if fewest else []), *(replace(best, cpu_layers=n) for n in counts)]

    def _threads(self, best: TunedSetting) -> list[TunedSetting]:
        return [best, *(replace(best, threads=count) for count in thread_counts())]

    def _ubatches(self, best: TunedSetting) -> list[TunedSetting]:
        """A larger batch needs a larger compute buffer, so each is placed afresh."""
        fewest = self._fewest_layers(best)
        settings = [best]
        for power in range((self.prompt_tokens // _SMALLEST_UBATCH).bit_length()):
            setting = replace(best, ubatch=_SMALLEST_UBATCH << power, cpu_layers=None)
            if best.cpu_layers is not None and (needed := self._fewest_layers(setting)) is not None:
                count = needed + best.cpu_layers - (fewest or 0)
                setting = replace(setting, cpu_layers=min(count, len(self._layers)))
            settings.append(setting)
        return settings

    def _confirmation(self, best: TunedSetting) -> list[Arm]:
        tuned = self._arm(TUNED, best)
        yours, loaded = trial_arm(YOURS, self.given)
        yours.setting = replace(self.first, sweep=best.sweep)
        # A placement by hand need not keep the margin to be worth beating.
        self._admit(yours, loaded.is_held)
        same_place = (yours.layer_map, yours.vram_mib) == (tuned.layer_map, tuned.vram_mib)
        is_same = same_place and replace(best, cpu_layers=None) == yours.setting
        return [tuned] if is_same else [yours, tuned]

    def _arm(self, name: str, setting: TunedSetting) -> Arm:
        arm, _ = trial_arm(name, self._request.with_(*self._flags(setting)))
        arm.setting = setting
        self._admit(arm, arm.fits)
        return arm

    def _admit(self, arm: Arm, fits: bool) -> None:
        """An arm without depths is never started."""
        if fits and arm.host_mib * MIB <= psutil.virtual_memory().available:
            arm.depths = [self.depth]

    def _name(self, setting: TunedSetting) -> str:
        if setting.sweep == "threads":
            return f"-t {setting.threads}"
        if setting.sweep == "ubatch":
            return f"-ub {setting.ubatch}"
        if (count := setting.cpu_layers) is None:
            return "--fit"
        return f"-ncmoe {count}" if self.has_experts else f"{count} FFN{'' if count == 1 else 's'}"

    def _flags(self, setting: TunedSetting) -> list[str]:
        flags = ["-t", str(setting.threads), "-ub", str(setting.ubatch)]
        if setting.ubatch > int(self.given.line.value("-b") or DEFAULT_BATCH):
            flags += ["-b", str(setting.ubatch)]  # which caps -ub
        if (count := setting.cpu_layers) is None:
            return flags
        if self.has_experts:
            return [*flags, "-ngl", "all", "-ncmoe", str(count)]
        moved = [matrix for layer in self._layers[:count] for matrix in self._weights.ffn(layer)]
        return [*flags, *self._weights.flags(moved)]

    @cached_property
    def _layers(self) -> list[int]:
        """Those that a count stands for, in the order in which they move."""
        if self.has_experts:
            return list(range(len(self._weights.loaded.layer_devices)))
        return [layer for layer in self._weights.largest_ffn_first if self._weights.ffn(layer)]

    def _fewest_layers(self, setting: TunedSetting) -> int | None:
        def fits(count: int) -> bool:
            flags = self._flags(replace(setting, cpu_layers=count))
            return self._request.inspect(self._request.line.with_(*flags)).fits

        counts = range(len(self._layers) + 1)
        # The first weights to move may cost more compute buffer than they free.
        fewest = 0 if fits(0) else bisect_left(counts, True, key=fits)
        return fewest if fewest in counts else None


def thread_counts() -> list[int]:
    """Half, three quarters and all of the cores that we may use, and all hardware threads."""
    logical = usable_cores()
    cores = min(psutil.cpu_count(logical=False) or logical, logical)
    return sorted({max(1, cores // 2), max(1, cores * 3 // 4), cores, logical})
