"""What the daemon and a compiler process say to each other. Its products are also cached."""

from __future__ import annotations

from msgspec import Struct, field

from kernqd.protocol.framing import Failed, Message
from kernqd.protocol.hardware import DeviceInfo, Form
from kernqd.protocol.pausing import Frame
from kernqd.protocol.signature import Signature
from kernqd.protocol.source import Source, Translation


class Probe(Message, frozen=True):
    backend: str


class Translate(Message, frozen=True):
    source: Source
    device: DeviceInfo


class Build(Message, frozen=True):
    code: bytes
    form: Form
    kernels: tuple[Signature, ...]
    device: DeviceInfo
    virtual: bool
    options: tuple[str, ...] = ()  # the translation's `build_options`
    may_pause: bool = True  # False once such a build has crashed, or passed a cap

    @property
    def looping(self) -> list[str]:
        """The symbols of the kernels that may have to pause."""
        return [each.symbol for each in self.kernels if each.has_loops and not each.unsplittable]


Request = Probe | Translate | Build


class Begun(Message, frozen=True):
    """The tools are loaded, and the user's code comes next. The caps count from here."""


class Found(Struct, frozen=True):
    info: DeviceInfo
    compilers: dict[str, str]  # the version of each language's compiler
    missing: dict[str, str]  # why each other language is not to be had


class Probed(Message, frozen=True):
    devices: tuple[Found, ...]


class Translated(Message, frozen=True):
    translation: Translation
    form: Form  # which may not be the device's own
    stateful: bool  # its kernels share global variables, so they are built and loaded together


class Built(Message, frozen=True):
    image: bytes
    why_whole: str  # why it could not be made sliceable, as a clause
    frames: dict[str, Frame] = field(default_factory=dict)  # by symbol, if it can pause
    why_no_pause: dict[str, str] = field(default_factory=dict)  # likewise, as a clause
    stateful: bool = False  # it has global variables that can change


Reply = Begun | Probed | Translated | Built | Failed
