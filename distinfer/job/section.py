"""What all sections of the job file share."""

import os
import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from distinfer.errors import listing, suggest
from distinfer.job.address import SCHEMES, Address

_PARAMETERS = ("endpoint_override", "scheme", "region")


def problem(message: str, key: str | None = None) -> PydanticCustomError:
    """A validation error in our own words; `key` points below the section that raises it."""
    return PydanticCustomError("job", "{message}", {"message": message, "key": key})


def not_yet(what: str, key: str | None = None) -> PydanticCustomError:
    return problem(f"{what} is not yet supported", key)


def one_of(*values: str, later: tuple[str, ...] = ()) -> BeforeValidator:
    def validate(value: Any) -> Any:
        if value in later:
            raise not_yet(f"'{value}'")
        if value is None:
            raise problem(f"the value is missing; choose from {listing(values)}")
        if value not in values:
            raise problem(f"unknown value '{value}'; {suggest(str(value), values)}")
        return value

    return BeforeValidator(validate)


def _absolute(path: str, info: ValidationInfo) -> str:
    if path.startswith("hf://"):
        return path
    if "://" in (path := path.removeprefix("file://")):
        raise not_yet(f"'{path.partition('://')[0]}://' storage")
    folder = info.context["folder"] if info.context else os.getcwd()
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def _absolute_or_stored(path: str, info: ValidationInfo) -> str:
    address = Address.parse(path)
    if address is None or address.scheme in ("file", "hf"):
        return _absolute(path, info)
    if address.scheme not in SCHEMES:
        raise problem(f"'{address.scheme}://' is not supported; give a path, or an s3://, gs:// or abfs:// address")
    if not re.fullmatch(r"[\w.$-]+(@[\w.-]+)?" if address.scheme == "abfs" else r"[\w.-]+", address.bucket):
        raise problem(f"expected a bucket's name after '{address.scheme}://'; a server goes in 'endpoint'")
    if address.scheme != "abfs" and (unknown := address.parameters.keys() - set(_PARAMETERS)):
        raise problem(f"the address has the unknown parameter '{min(unknown)}'; {suggest(min(unknown), _PARAMETERS)}")
    return path


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise problem("expected a number")
    return value


NoFlag = BeforeValidator(_not_a_flag)
AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_Path = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]
Location = Annotated[_Path, AfterValidator(_absolute)]
StoredLocation = Annotated[_Path, AfterValidator(_absolute_or_stored)]  # which may be in an object store
Count = Annotated[int, Field(gt=0), NoFlag]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NoFlag]
Names = Annotated[tuple[str, ...], AsList]
PythonName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+$")]


class Section(BaseModel):
    """A mapping in the job file. Unknown keys are refused with the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for
    later: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            if cls.shorthand is None:
                raise problem(f"expected a mapping with keys such as '{next(iter(cls.model_fields))}'")
            return {cls.shorthand: given}
        for key in map(str, given):
            if key in cls.later:
                raise not_yet(f"'{key}'", key)
            if key not in cls.model_fields:
                raise problem(f"unknown key '{key}'; {suggest(key, [*cls.model_fields, *cls.later])}", key)
        return given
