"""Deciding what each field looks like, when the files do not all agree."""

from collections import Counter
from collections.abc import Sequence

from trainkit.config.data_schema import DataConfig, FieldConfig
from trainkit.data.encoding import Encoding
from trainkit.data.stores.columns import Part
from trainkit.data.stores.fields import Field, describe
from trainkit.errors import TrainkitError

_Look = tuple[object, ...]  # the shape of each column of numbers, and the kind of any other


def field_of(name: str, parts: Sequence[Part], data: DataConfig, encoding: Encoding) -> Field:
    """Describe a field by what most parts look like, so that an odd first file is the one that is blamed."""
    config, floating = data.fields.get(name, FieldConfig()), name in encoding.floats
    looks = [tuple(each.shape if each.kind == "number" else each.kind for each in part.columns[name]) for part in parts]
    usual = Counter(looks).most_common(1)[0][0]
    same = [part for part, look in zip(parts, looks, strict=True) if look == usual]
    odd = [part for part, look in zip(parts, looks, strict=True) if look != usual and _axes(look) == _axes(usual)]
    axes, patch = _axes(usual)[0], data.patch
    if patch.size and (name in patch.fields or (not patch.fields and axes >= len(patch.size))):
        return describe(name, config, same + odd, floating, varies=True)
    if not axes or not (config.pad or _is_meant(len(odd), len(parts), config, data)):
        return describe(name, config, same, floating)
    if encoding.rules.refuses and not (config.pad or data.collate or data.batch_size == 1):
        raise TrainkitError(
            f"The samples of {name} differ in shape: {same[0].file} has {same[0].columns[name][0].shape}, and "
            f"{odd[0].file} has {odd[0].columns[name][0].shape}. To pad each batch with zeros, which the model and "
            f"the loss then see, set data.fields.{name}.pad=true. Otherwise use data.patch or data.batch_size=1."
        )
    return describe(name, config, same + odd, floating, varies=True)


def _is_meant(odd: int, parts: int, config: FieldConfig, data: DataConfig) -> bool:
    """Whether unequal shapes look intended. One odd sample among many is a mistake, and several are not."""
    if config.shape or data.on_error == "skip" or data.window.length:
        return False
    return odd >= (1 if data.batch_size == 1 or data.collate else min(2, parts / 2))


def _axes(look: _Look) -> list[int]:
    return [len(each) if isinstance(each, tuple) else 0 for each in look]
