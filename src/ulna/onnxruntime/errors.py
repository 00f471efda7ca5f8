"""ONNX Runtime's exceptions. Each is also an `UlnaError`, and has the same message prefix."""

from __future__ import annotations

from typing import ClassVar, Self

from ulna.errors import UlnaError


class _StatusError(UlnaError):
    status: ClassVar[str]

    @classmethod
    def because(cls, reason: object) -> Self:
        return cls(f"[ONNXRuntimeError] : {cls.status} : {reason}")


class Fail(_StatusError):
    status = "1 : FAIL"


class InvalidArgument(_StatusError):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(_StatusError):
    status = "3 : NO_SUCHFILE"


class NoModel(_StatusError):
    status = "4 : NO_MODEL"


class EngineError(_StatusError):
    status = "5 : ENGINE_ERROR"


class RuntimeException(_StatusError):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(_StatusError):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(_StatusError):
    status = "8 : MODEL_LOADED"


class NotImplemented(_StatusError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(_StatusError):
    status = "10 : INVALID_GRAPH"


class EPFail(_StatusError):
    status = "11 : EP_FAIL"


class ModelLoadCanceled(_StatusError):
    status = "12 : MODEL_LOAD_CANCELED"


class ModelRequiresCompilation(_StatusError):
    status = "13 : MODEL_REQUIRES_COMPILATION"


class NotFound(_StatusError):
    status = "14 : NOT_FOUND"


class UsageError(UlnaError, ValueError, RuntimeError):
    """Misuse of the API, for which ONNX Runtime raises `ValueError` or `RuntimeError`."""
