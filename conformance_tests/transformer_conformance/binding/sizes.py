"""The value of each role at one size, for arguments, configuration objects and globals alike."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from transformer_conformance.binding import hints
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.discovery.missing import Missing
from transformer_conformance.harness.interface import CONFIG_FIELDS
from transformer_conformance.records.exceptions import NoSuchSetting
from transformer_spec import END, PAD, START, Config

_CONSTANTS = {
    "pad": PAD,
    "start": START,
    "end": END,
    "zero": 0.0,
    "one": 1,
    "ratio": 4,
    "experts": 4,
    "active_experts": 2,
    "last_axis": -1,
}
_SECTION = r"(model|transformer|encoder|decoder|attention|arch\w*|net|data|train\w*)( config)?"
_DERIVED: dict[str, Callable[["Sizes"], Any]] = {
    "d_k": lambda s: s["d_model"] // s.config.heads,
    "root_d_k": lambda s: s["d_k"] ** 0.5,
    "inverse_root_d_k": lambda s: s["d_k"] ** -0.5,
    "keep_rate": lambda s: 1 - s["dropout"],
    "confidence": lambda s: 1 - s["smoothing"],
    "vocabulary": lambda s: _Vocabulary(s["vocab_size"]),
    "shape": lambda s: [s["d_model"]],
    "device": lambda s: s.device,
    "rngs": lambda s: import_module("flax.nnx").Rngs(0),
}
_NO_ROLES = {"d_v", "learned_positions", "architecture", "window", "input_feeding"}
ROLES = (*sorted(CONFIG_FIELDS - _NO_ROLES | _DERIVED.keys()), *_CONSTANTS)

ABSENT = object()
"""Stands for a setting that the code's own configuration lacks."""


class Sizes:
    """Notes in `taken` each role that the code asks for."""

    def __init__(
        self,
        config: Config,
        kind: str,
        device: str,
        pinned: Mapping[str, str | Fixed],
        taken: set[str],
        extra: Mapping[str, Any],
    ) -> None:
        self.config: Config = config
        self.device: str = device
        self.extra = extra
        self._kind, self._pinned, self._taken = kind, pinned, taken
        self.reads = 0
        self.derived: dict[Any, Any] = {}

    def __getitem__(self, role: str | Fixed) -> Any:
        if isinstance(role, Fixed):
            return role.value
        self.reads += 1
        if role in _DERIVED:
            return _DERIVED[role](self)
        self._taken.add(role)
        if role in self.extra:
            return self.extra[role]
        if role == "kv_heads":
            return self.config.kv_heads or self["heads"]
        return _CONSTANTS[role] if role in _CONSTANTS else getattr(self.config, role)

    def role_of(self, name: str) -> str | Fixed | None:
        """For a global or an attribute, which no probe can try in several roles."""
        if name in self._pinned:
            return self._pinned[name]
        role = next(iter(hints.size_roles(name, self._kind)), None)
        known = role in ROLES or role in self.extra
        return (
            role if known and (role in ("dropout", "pad") or not hints.usual_values(name)) else None
        )

    def setting(self, name: str, own: Any) -> Any:
        """An attribute of a configuration, whose value in the code's own one is `own`."""
        role = self.role_of(name)
        is_a_size = own is ABSENT or own is None or type(own) in (int, float)
        if role and (isinstance(role, Fixed) or is_a_size or role == "device"):
            return self[role]
        if own is not ABSENT:
            return own
        if usual := hints.usual_values(name):
            return usual[0].value
        raise NoSuchSetting(f"the configuration has no {name}")

    def replaces(self, name: str) -> bool:
        return self.role_of(name) is not None or hints.matches(hints.CONFIG, name)

    def replacement(self, name: str, own: Callable[[], Any]) -> Any:
        if role := self.role_of(name):
            return self[role]
        self.reads += 1
        return Options(self, own)


class Options:
    """A configuration object. Sizes come from the case, and the rest from the code's own one."""

    def __init__(self, sizes: Sizes, own: Callable[[], Any]) -> None:
        self.__sizes, self.__own = sizes, own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.__default(name)
        if hints.matches(_SECTION, name) and not isinstance(value, int | str | bool):
            return Options(self.__sizes, lambda: None if value is ABSENT else value)
        return self.__sizes.setting(name, value)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name) if self.__sizes.role_of(name) else default

    def __default(self, name: str) -> Any:
        if "_Options__loaded" not in vars(self):
            try:
                self.__loaded = self.__own()
            except KeyError:
                self.__loaded = None
        if isinstance(self.__loaded, Mapping):
            return self.__loaded.get(name, ABSENT)
        if isinstance(self.__loaded, Missing):
            return ABSENT
        return getattr(self.__loaded, name, ABSENT)


class _Vocabulary(int):
    """For an argument that may be a size or a list of tokens."""

    def __len__(self) -> int:
        return int(self)
