"""Reading `multipart/form-data`, in memory alone."""

from typing import Any

from burnish._base._extras import import_extra
from burnish.serve._openai.calls import OP
from burnish.serve._refusal import Refusal, quoted

_FORM = "multipart/form-data"
_MAX_PARTS = 64


def import_parser() -> Any:
    return import_extra(OP, "python_multipart.multipart", "serve")


def parse_form(content_type: str, body: bytes) -> dict[str, Any]:
    """Return each field's text and each file's bytes. A field named `x[]` adds to the list `x`."""
    multipart, form = import_parser(), dict[str, Any]()
    kind, options = multipart.parse_options_header(content_type)
    if kind.lower() != _FORM.encode() or not options.get(b"boundary"):
        expected = f"a Content-Type of {_FORM}, with its boundary"
        raise Refusal(f"expected {expected}, got {quoted(content_type)}")
    parts: list[tuple[bytes, str | bytes]] = []
    ends: list[bool] = []

    def add(part: Any, value: str | bytes) -> None:
        if len(parts) == _MAX_PARTS:
            raise Refusal(f"expected at most {_MAX_PARTS} parts in the form, got more")
        parts.append((part.field_name, value))

    try:
        parser = multipart.FormParser(
            _FORM,
            lambda field: add(field, (field.value or b"").decode()),
            lambda file: add(file, file.file_object.getvalue()),
            on_end=lambda: ends.append(True),
            boundary=options[b"boundary"],
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise Refusal(f"the body is not valid {_FORM} ({quoted(str(error))})") from None
    if not ends:
        raise Refusal(f"the body is not valid {_FORM}, since its last boundary is missing")
    for key, value in parts:
        name = key.decode(errors="replace")
        short = name.removesuffix("[]")
        if short in form and not (name != short and isinstance(form[short], list)):
            raise Refusal(f"the field {quoted(short)} is given twice", param=short[:60])
        form[short] = value if name == short else [*form.get(short, []), value]
    return form
