"""Judges new text against the type that a dataset has, as if the dataset's rows were a file that came first."""

import pyarrow as pa

from shardmill.cells import agreement
from shardmill.cells.agreement import TEXT, Formats, Group, Groups, Spelling
from shardmill.cells.inference import CellFacts, ColumnFacts
from shardmill.cells.json_facts import KIND_NAMES, JsonFacts, named
from shardmill.errors import SchemaError, excerpt
from shardmill.kernels import cells as cell_kernel
from shardmill.kernels.json_tape import ARRAY, BOOL, NUMBER, OBJECT, STRING
from shardmill.schema import types
from shardmill.schema.model import Feature

_REMEDY = "Declare how to read it with --schema, or convert all the inputs at once."
_WHOLE = cell_kernel.INTEGER | cell_kernel.DOUBLE | cell_kernel.DECIMAL


def _implied(type_: pa.DataType) -> CellFacts:
    """The facts of cells that would have been given this plain type, or the nearest that inference gives."""
    if type_ == pa.null():
        return CellFacts()
    if pa.types.is_integer(type_) or pa.types.is_duration(type_):
        return CellFacts(_WHOLE, has_value=1)
    if pa.types.is_floating(type_):
        return CellFacts(cell_kernel.DOUBLE | cell_kernel.DECIMAL, has_value=1, has_fraction=1)
    if pa.types.is_decimal(type_):
        return CellFacts(cell_kernel.DECIMAL, has_value=1, has_fraction=1, fraction_digits=max(type_.scale, 0))
    if pa.types.is_timestamp(type_):
        reading = cell_kernel.UTC_TIMESTAMP if type_.tz else cell_kernel.TIMESTAMP
        return CellFacts(reading, has_value=1, fraction_digits=9 * (type_.unit == "ns"))
    if pa.types.is_date(type_):
        return CellFacts(cell_kernel.DATE, has_value=1)
    return CellFacts(cell_kernel.BOOL, has_value=1) if type_ == pa.bool_() else TEXT


def _holds(type_: pa.DataType, facts: CellFacts) -> bool:
    """Whether a plain type is still right, given the facts of old and new cells. Parsing checks ranges."""
    found, usual = facts.type(), _implied(type_).type()
    if found == usual or type_ == pa.null():
        return True
    if type_ == pa.uint64():
        return bool(facts.readings & cell_kernel.DECIMAL and not facts.has_fraction)
    if pa.types.is_decimal(found):
        if pa.types.is_decimal(type_):
            return bool(found.scale == type_.scale or type_.precision not in (38, 76))
        return type_ in (pa.float16(), pa.float32()) and found.scale > 0  # rounding is what these were chosen for
    # Parsing refuses whatever these would lose.
    return bool(type_ != usual and pa.types.is_timestamp(type_)) or (usual == pa.string() and not types.is_text(type_))


def old_groups(feature: Feature) -> Groups:
    """What a feature says about the cells that it was read from."""
    facts = _implied(types.plain(feature.value_type))
    if feature.format is None:
        return {agreement.PLAIN: Group(ColumnFacts(facts))}
    return {Spelling((feature.format,)): Group(ColumnFacts(TEXT, {feature.format: facts}))}


def check_column(type_: pa.DataType, old: Groups, new: Groups, commas: set[str]) -> None:
    """Refuse new cells with which the old ones would have got another type."""

    def found(groups: Groups) -> CellFacts:
        both = agreement.pooled([old, groups])
        return agreement.settled_facts(both, agreement.settled_formats(both, commas))

    plain = types.plain(type_)
    if _holds(plain, facts := found(new)):
        return
    culprits = [group for spelling, group in new.items() if not _holds(plain, found({spelling: group}))]
    culprit = next(iter(culprits or new.values()), Group(ColumnFacts()))
    example = f", as it holds {excerpt(culprit.facts.example)}" if culprit.facts.example else ""
    cause = f"the dataset has it as {types.spell(type_)}, but with this input it would be {types.spell(facts.type())}"
    raise SchemaError(cause + example, _REMEDY, path=culprit.path)


def check_meanings(before: Formats, after: Formats) -> None:
    """Refuse new files that show the old ones to have meant other values."""
    for spelling, format in before.items():
        if spelling not in after or after[spelling] != format:
            was = repr(format) if format else "plain numbers"
            raise SchemaError(f"the dataset's ambiguous cells were read as {was}, which this input belies", _REMEDY)


def joined_type(known: pa.DataType, facts: JsonFacts, inside: str = "") -> pa.DataType:
    """The type of old values and new JSON together. It is the known one, with any new keys, or is refused."""
    if not facts.kinds or types.is_json(known):
        return known
    if known == pa.null():
        return facts.type(inside, is_item=inside.endswith("[]"))
    plain = types.outer(known)
    for kind, place in facts.kinds.items():
        if not _takes(known, kind):
            raise _refusal(known, inside, f"it holds {KIND_NAMES[kind]} at {place}")
    if isinstance(known, pa.MapType) and OBJECT in facts.kinds:
        if facts.item:
            joined_type(types.plain(known), JsonFacts({ARRAY: facts.kinds[ARRAY]}, item=facts.item), inside)
        return _joined_map(known, facts, inside)
    if isinstance(plain, pa.StructType):
        if facts.pool:
            raise _refusal(known, inside, f"the objects from {facts.kinds[OBJECT]} on have too many different keys")
        fields = {field.name: field for field in plain}
        for key, member in facts.members.items():
            field = fields.get(key, pa.field(key, pa.null()))
            fields[key] = field.with_type(joined_type(field.type, member, f"{inside}.{key}"))
        wider = pa.struct(fields.values())
    elif facts.item:
        plain = types.plain(known) if isinstance(known, pa.MapType) else plain
        item = plain.value_field
        wider = types.list_like(plain, item.with_type(joined_type(item.type, facts.item, f"{inside}[]")))
    else:
        if NUMBER in facts.kinds and not _holds(plain, both := _implied(plain).merged(facts.numbers)):
            found = types.spell(both.type(are_numbers=True))
            raise _refusal(known, inside, f"the numbers from {facts.kinds[NUMBER]} on would make it {found}")
        return known
    return known if wider == plain else wider


def _takes(known: pa.DataType, kind: int) -> bool:
    plain = types.plain(known)
    fitting: dict[int, bool] = {
        BOOL: plain == pa.bool_(),
        NUMBER: types.is_number(plain) or pa.types.is_duration(plain),
        STRING: types.is_text(plain) or types.is_bytes(plain) or types.is_moment(plain),
        ARRAY: types.is_list(plain),
        OBJECT: isinstance(plain, pa.StructType) or isinstance(known, pa.MapType),
    }
    return fitting[kind]


def _joined_map(known: pa.DataType, facts: JsonFacts, inside: str) -> pa.DataType:
    key_type = types.plain(known.key_type)
    if not _holds(key_type, _implied(key_type).merged(facts.all_keys())):
        raise _refusal(known, inside, f"the keys from {facts.kinds[OBJECT]} on would change")
    item = joined_type(known.item_type, facts.all_values(), f"{inside}.*")
    return known if item == known.item_type else pa.map_(known.key_field, known.item_field.with_type(item))


def _refusal(known: pa.DataType, inside: str, reason: str) -> SchemaError:
    return SchemaError(f"the dataset has {named(inside)} as {types.spell(known)}, but {reason}", _REMEDY)


def check_documents(known: pa.DataType, facts: JsonFacts) -> None:
    """Refuse JSON that the known type cannot hold as it is."""
    if (wider := joined_type(known, facts)) != known:
        raise _refusal(known, "", f"this input needs {types.spell(wider)}")
