"""Pickling what a user has added to an object that holds C handles."""

from types import MemberDescriptorType
from typing import Any

from ._device import Device


class OwnFields:
    """cgrt's classes keep their own state in slots. Every other field is the user's."""

    __slots__ = "__dict__", "__weakref__", "_device"
    _device: Device

    @property
    def _pickled_device(self) -> str | None:
        """What was on a GPU must open on a machine that has none."""
        return "cpu" if self._device.gpu is None else None

    def __getstate__(self) -> Any:
        slots = {
            name: getattr(self, name)
            for kind in type(self).__mro__
            if not kind.__module__.startswith("cgrt.")
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType) and hasattr(self, name)
        }
        return (vars(self).copy(), slots) if slots else vars(self).copy()
