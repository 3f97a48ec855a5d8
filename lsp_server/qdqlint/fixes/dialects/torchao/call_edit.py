"""The edit of one call that hands torchao a config."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from qdqlint.fixes.builder import NotEditableError, or_paste
from qdqlint.fixes.code import Code
from qdqlint.fixes.dialects.arguments import own_value, users_call, written_entries
from qdqlint.fixes.dialects.change import ConfigChange
from qdqlint.fixes.dialects.torchao.configs import HOME, Config, beside, change_in_place, loses_a_field
from qdqlint.fixes.dialects.torchao.origin import is_by_name, origin_to_change, place_to_edit
from qdqlint.fixes.dialects.torchao.table import (
    DEFAULT,
    Selector,
    exact_key,
    is_regex,
    key_literal,
    written_table,
)
from qdqlint.fixes.dialects.torchao.variables import Variables, names_a_format
from qdqlint.fixes.patterns import module_names
from qdqlint.fixes.syntax import argument, resolved, unused_name
from qdqlint.report import Override
from qdqlint.report.layer import FLOAT
from qdqlint.source.calls import unpacks
from qdqlint.source.edits import EditableFile, Import
from qdqlint.source.layout import inline, primary

_BY_NAME = Import(HOME, "FqnToConfig")
_MOST_INLINE = 80
_Entries = dict[str, Config | None]
"""None stands for the config that the call has now."""


class CallEdit:
    """What changes in one call of `quantize_` or `TorchAoConfig`."""

    def __init__(self, change: ConfigChange, override: Override) -> None:
        self._change = change
        self._override = override
        self._is_loading = override.dialect == "transformers"
        self._selector = Selector(self._names_of(module_names(change.conversion)), self._is_loading)
        self.followers: _Entries = {}
        """What the new default means for each layer. That can differ with its shape."""
        self.exceptions: _Entries = {}
        self.setup: str | None = None
        """A call of one of the model's methods, which has to come first."""

    def _names_of(self, modules: Iterable[str]) -> list[str]:
        """As the call sees them, in whichever of the submodules that it is given."""
        own = {each.prefix: each for each in self._overrides_of_the_call}.values()
        inside = (each.relative(name) for name in modules for each in own if each.reaches(name))
        return [name + ".weight" * self._is_loading for name in dict.fromkeys(inside)]

    @property
    def _overrides_of_the_call(self) -> list[Override]:
        return [each for each in self._change.conversion.overrides if each.used == self._override.used]

    @property
    def default(self) -> Config | None:
        counts = Counter(x for name, x in self.followers.items() if x and name not in self.exceptions)
        return counts.most_common(1)[0][0] if counts else None

    @property
    def changes_a_layer(self) -> bool:
        return any(each and not each.is_present for each in (self.followers | self.exceptions).values())

    def _differing(self) -> _Entries:
        """The layers that do not get the default."""
        default, followers = self.default, self.followers if self.default else {}
        wanted = (followers | self.exceptions).items()
        return {name: config for name, config in wanted if name not in followers or config != default}

    def _grouped(self, by_name: Mapping[str, Config | None]) -> _Entries:
        groups = defaultdict(list)
        for name, config in by_name.items():
            groups[config].append(name)
        return {key: config for config, names in groups.items() for key in self._selector.keys(names)}

    def _snippet(self) -> Code:
        if not (differing := self._differing()) and self.default:
            return self.default.code
        entries = self._grouped(differing)
        entries |= dict.fromkeys(self._default_keys(differing, entries), self.default)
        items = (
            (config.code if config else Code("config")).inside(f"    {key_literal(key, chr(34))}: ", ",\n")
            for key, config in entries.items()
        )
        table = Code.join("", items).inside("FqnToConfig({\n", "})", _BY_NAME)
        return table if self._is_loading else table.inside("quantize_(model, ", ", filter_fn=None)")

    def _adopt_a_default(self) -> None:
        """Where every layer of a call is an exception, their commonest config replaces the call's own."""
        change, own = self._change, self._overrides_of_the_call
        covered = self._names_of(change.layers[name].module for each in own for name in each.covered)
        users = (x for x in change.report.conversions if any(y.used == own[0].used for y in x.overrides))
        if is_by_name(self._override) or len(list(users)) > 1 or not self.exceptions.keys() >= set(covered):
            return
        configs = Counter(x for x in map(self.exceptions.get, covered) if x and x.key != FLOAT)
        commonest = max(configs, key=configs.__getitem__, default=None)
        if commonest and configs[commonest] > 1:
            self.followers = {name: commonest for name in covered if self.exceptions[name] == commonest}
            self.exceptions = {name: x for name, x in self.exceptions.items() if name not in self.followers}

    def write(self) -> None:
        override = self._override
        self._adopt_a_default()
        with or_paste(self._snippet):
            if override.dialect == "rescaling":
                raise NotEditableError("AWQ and SmoothQuant fix a layer's config in their prepare step")
            has_exceptions = bool(self._differing())
            try:
                file, call, given = self._users_call()
            except NotEditableError:
                default = None if has_exceptions or self.setup else self.default
                if not (default and (origin := origin_to_change(self._change, override, default))):
                    raise
                change_in_place(self._change.builder, *origin, default)
                return
            if self.setup:
                self._write_setup(file, call)
            home, given = place_to_edit(
                self._change, override, file, given, None if has_exceptions else self.default
            )
            table = written_table(home, given)
            if table and not self._change.is_exported(home, table):
                self._extend(home, table)
            elif is_by_name(override):
                self._lay_over(home, given)
            elif has_exceptions:
                self._replace(home, call, given)
                self._drop_filter(file, call)
            elif self.default:
                self._change_default(home, given, self.default)

    def _users_call(self) -> tuple[EditableFile, ast.Call, ast.expr]:
        """With its argument for the config."""
        function = "TorchAoConfig" if self._is_loading else "quantize_"
        file, call = users_call(self._change, self._override.used, function)
        given = argument(call, 0, "quant_type") if self._is_loading else argument(call, 1, "config")
        may_hide_a_filter = unpacks(call) and not (self._is_loading or argument(call, 2, "filter_fn"))
        if not given or (may_hide_a_filter and self._differing()):
            raise NotEditableError(f"the arguments of {function} are unpacked")
        return file, call, given

    def _write_setup(self, file: EditableFile, call: ast.Call) -> None:
        model = None if self._is_loading else argument(call, 0, "model")
        statement = next(each for each in file.source.ancestors(call) if isinstance(each, ast.stmt))
        is_plain = isinstance(statement, ast.Expr) and statement.value is call
        if not (model and is_plain) or _has_effects(model):
            raise NotEditableError(f"the model also needs a call of `{self.setup}`, and has no name here")
        self._change.builder.insert(file, statement, Code(f"{primary(file.source, model)}.{self.setup}"))

    def _made(self, file: EditableFile, given: ast.expr, default: Config) -> ast.expr:
        """The value of the variable `given`, if that can become `default`. Else `given` itself."""
        made = own_value(self._change, file, given)
        return given if loses_a_field(file.source, made, default) else made

    def _change_default(self, file: EditableFile, given: ast.expr, default: Config) -> None:
        builder = self._change.builder
        if (made := self._made(file, given, default)) is given and isinstance(given, ast.Name):
            builder.wrap(file, given, beside(file, resolved(file.source, given), default))
        else:
            change_in_place(builder, file, made, default)

    def _items(self, file: EditableFile, entries: _Entries, old: ast.expr, names: Variables) -> list[str]:
        """`old` is the user's config."""

        def value(config: Config | None) -> str:
            if config:
                return names.name(beside(file, resolved(file.source, old), config), config.variable)
            text = inline(file.source, old)
            return text if isinstance(old, ast.Name) else names.name(Code(text), "base_config")

        return [f"{key_literal(key, file.quote)}: {value(config)}" for key, config in entries.items()]

    def _write_table(self, file: EditableFile, given: ast.expr, items: list[str], names: Variables) -> None:
        table = _dict_of(items, names, "by_layer")
        file.rewrite(given, self._change.builder.use(file, Code(f"FqnToConfig({table})", (_BY_NAME,)), given))

    def _replace(self, file: EditableFile, call: ast.Call, given: ast.expr) -> None:
        """Puts an `FqnToConfig` in the place of a plain config."""
        builder, default, differing = self._change.builder, self.default, self._differing()
        made = self._made(file, given, default) if default else given
        if default and made is not given and None not in differing.values():
            change_in_place(builder, file, made, default)
            default = None
        others = (each for other in self._change.report.conversions for each in other.overrides)
        is_reused = sum(each.used == self._override.used for each in others) > 1
        if self._override.scope == "filter" and is_reused:
            names = Variables(builder, file, given, is_wanted=len(differing) > 2)
            config = names.name(default.code, default.variable) if default else inline(file.source, given)
            exact = self._items(file, {exact_key(x): each for x, each in differing.items()}, given, names)
            items = self._filtered(file, call, config, exact, names)
        else:
            entries = self._grouped(differing)
            rest = dict.fromkeys(self._default_keys(differing, entries), default)
            names = Variables(builder, file, given, is_wanted=_is_long(entries | rest))
            items = self._items(file, entries | rest, given, names)
        self._write_table(file, given, items, names)

    def _drop_filter(self, file: EditableFile, call: ast.Call) -> None:
        """`quantize_` takes an `FqnToConfig` only with `filter_fn=None`."""
        if self._is_loading:
            return
        if filter_fn := argument(call, 2, "filter_fn"):
            file.replace(file.source.span(filter_fn), "None")
        else:
            file.add_last(call, "filter_fn=None")

    def _default_keys(self, differing: _Entries, entries: _Entries) -> list[str]:
        """`_default` would take what a filter left out, and under transformers the biases too."""
        if self._override.scope != "filter" and not (self._is_loading or self._has_nested_layers()):
            return [DEFAULT]
        covered = [self._change.layers[name] for name in self._override.covered]
        # transformers spares the head whatever a key says.
        meant = self._names_of(each.module for each in covered if each.quantized or each.left_in_float)
        rest = set(meant) - differing.keys()
        keys = self._selector.keys(self._names_of(each.module for each in covered)).items()
        return [key for key, own in keys if key not in entries and rest.intersection(own)]

    def _has_nested_layers(self) -> bool:
        """Unlike `_default`, a plain config passes over a linear layer inside another, as in LoRA."""
        inside = tuple(f"{self._change.layers[name].module}." for name in self._override.covered)
        layers = self._change.conversion.layers
        return any(x.op == "linear" and not x.quantized and x.module.startswith(inside) for x in layers)

    def _filtered(
        self,
        file: EditableFile,
        call: ast.Call,
        config: str,
        exceptions: list[str],
        names: Variables,
    ) -> list[str]:
        """For a call that runs several times. `FqnToConfig` admits no filter, so it chooses the names."""
        model, filter_fn = argument(call, 0, "model"), argument(call, 2, "filter_fn")
        if not (filter_fn and model) or _has_effects(model):
            raise NotEditableError("the model that `filter_fn` applies to has no name here")
        name, module = (unused_name(file.source, each, within=call) for each in ("name", "module"))
        test = primary(file.source, filter_fn)
        modules = f"{primary(file.source, model)}.named_modules()"
        if sum(each.prefix == self._override.prefix for each in self._overrides_of_the_call) > 1:
            # Each run takes other layers of one model, and none may be quantized twice.
            config, exceptions = f"{_dict_of(exceptions, names, 'exceptions')}.get({name}, {config})", []
        chosen = f"**{{{name}: {config} for {name}, {module} in {modules} if {test}({module}, {name})}}"
        return [chosen, *exceptions]

    def _ahead_of(self, keys: list[str], by_name: _Entries) -> _Entries:
        """Entries that win over `keys`, if their patterns come first and their names replace equal ones."""
        selector, loose, entries = self._selector, {}, {}
        for name, config in by_name.items():
            if (now := selector.winner(keys, name)) and selector.beats_regexes(now, name):
                entries[exact_key(name) if is_regex(now) else now] = config
            else:
                loose[name] = config
        for key, config in self._grouped(loose).items():
            selected = [name for name in loose if selector.winner([key], name)] if key in keys else []
            entries |= dict.fromkeys(map(exact_key, selected) if selected else [key], config)
        return entries

    def _lay_over(self, file: EditableFile, given: ast.expr) -> None:
        """Around an `FqnToConfig` of the user's that is made elsewhere."""
        keys = [each.pattern for each in self._overrides_of_the_call]
        followers = {name: config for name, config in self._differing().items() if config}
        if len(followers) < len(self._differing()):
            raise NotEditableError("the `_default` entry is not written out in your code")
        entries = self._ahead_of(keys, dict(followers)) | ({DEFAULT: self.default} if self.default else {})
        names = Variables(self._change.builder, file, given, is_wanted=len(entries) > 1)
        items = dict(zip(entries, self._items(file, entries, given, names), strict=True))
        first = [items.pop(key) for key in entries if is_regex(key)]
        match given:
            case ast.Call(ast.Name("FqnToConfig"), [ast.DictComp() | ast.Name() as table], []):
                rest = f"**{inline(file.source, table)}"
            case _:
                rest = f"**{primary(file.source, given)}.fqn_to_config"
        self._write_table(file, given, [*first, rest, *items.values()], names)

    def _extend(self, file: EditableFile, table: ast.Dict) -> None:
        """Changes the user's own `FqnToConfig`, or the one that an earlier fix wrote."""
        builder, selector, wanted = self._change.builder, self._selector, self._differing()
        written = {key: value for key, value in written_entries(table).items() if isinstance(key, str)}
        keys, is_whole = list(written), len(written) == len(table.keys)
        if not is_whole:
            keys = [each.pattern for each in self._overrides_of_the_call] + keys
        old = written.get(DEFAULT, table.values[-1])
        entries: _Entries = {}
        if self.default and DEFAULT not in written:
            wanted = {name: each for name, each in (self.followers | wanted).items() if each}
        elif self.default and names_a_format(old):  # A change in place would leave that name wrong.
            entries[DEFAULT] = self.default
        elif self.default and None not in wanted.values():
            self._change_default(file, old, self.default)
        elif self.default:
            builder.wrap(file, old, self.default.code)
        # An entry all of whose layers change takes the commonest of their configs.
        won = defaultdict(list)
        for name in selector.names if is_whole else ():
            won[selector.winner(keys, name)].append(name)
        for key, own in won.items():
            if key and wanted.keys() >= set(own):
                entries[key] = Counter(wanted[name] for name in own).most_common(1)[0][0]
                wanted = {x: config for x, config in wanted.items() if x not in own or config != entries[key]}
        entries |= self._ahead_of(keys, wanted)
        names = Variables(builder, file, table, is_wanted=len(entries) > 1 or isinstance(old, ast.Name))
        items = dict(zip(entries, self._items(file, entries, old, names), strict=True))
        replaced = [key for key in entries if key in written]
        for key in replaced:
            value = items.pop(key).removeprefix(f"{key_literal(key, file.quote)}: ")
            file.replace(file.source.span(written[key]), value)
        names.remove_unused([written[key] for key in replaced])
        # What is unpacked may hold the same name, and the last one counts.
        last = [items.pop(key) for key in list(items) if not is_whole and not is_regex(key)]
        if items:
            file.add_first(table, list(items.values()))
        if last:
            file.add_last(table, *last)


def _is_long(entries: _Entries) -> bool:
    """Whether they would no longer read well inside the call."""
    return len(entries) > 2 or sum(len(each.code.text) for each in entries.values() if each) > _MOST_INLINE


def _dict_of(items: list[str], names: Variables, variable: str) -> str:
    if not names.can_add:
        return f"{{{', '.join(items)}}}"
    return names.name(Code("{\n" + "".join(f"    {item},\n" for item in items) + "}"), variable)


def _has_effects(expression: ast.expr) -> bool:
    return any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(expression))
