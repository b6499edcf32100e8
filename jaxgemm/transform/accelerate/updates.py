"""Traces a function that updates Python objects, and gives the updates to the caller's objects.

The function gets copies of the pytrees among its arguments, which hold tracers. Every other object
that it can reach, such as one that it closes over, is the caller's own. Whatever tracers it leaves
in either kind become further results of the call, and the arrays that come out take their places.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jaxgemm import settings
from jaxgemm.jax_internals import tracers
from jaxgemm.transform.accelerate import objects
from jaxgemm.transform.accelerate.call import staged
from jaxgemm.transform.accelerate.objects import Fields, Snapshot
from jaxgemm.transform.accelerate.templates import Cutter, Filler

# A longer container that a function closes over is taken for data, which is too slow to search.
_DATA_SET_LENGTH = 10_000


def call(fn: Callable[..., Any], quantize: str | None, args: Any, kwargs: Any) -> Any:
    """Traces `fn` into one call. If that raises, no object is left with a tracer."""
    given = fn, args, kwargs
    own = Snapshot(objects.module_of(fn))
    # What the function can also reach by another path is not copied, or it would see two versions.
    own.add(objects.leaves(given), longest=_DATA_SET_LENGTH)
    arguments = Cutter(_is_array, is_kept=lambda x: id(x) in own.entries)
    template = arguments.template(given)
    own.add([given])
    result: Any = None
    updates: list[_Update] = []

    def flat(*arrays: Any) -> list[Any]:
        nonlocal result
        fn, args, kwargs = copies = Filler(arrays).build(template)
        watch = _Watch(own, given, copies)
        returned = None
        try:
            returned = fn(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ == "TraceContextError":  # Flax raises this.
                error.add_note(
                    "Like `jit`, `accelerate` cannot update an NNX object that a function closes "
                    "over. Pass it in, as in `accelerate(lambda model, x: model(x))(model, x)`."
                )
            raise
        finally:
            result = watch.cutter.template(returned)
            updates.extend(watch.take_updates())
        return watch.cutter.arrays

    filler = Filler(staged(flat, settings.current(), quantize)(*arguments.arrays))
    for update in updates:
        update.apply(filler, own.module)
    return filler.build(result)


def _is_array(x: Any) -> bool:
    # A Flax variable passes for the array in it.
    return isinstance(x, jax.Array) and objects.contents(x) is None


@dataclass
class _Update:
    """What became of one object. It holds no tracer, and so may outlive the trace."""

    target: Any
    keys: list[Hashable]  # These are all of its keys, in order.
    changed: Fields  # The values are templates.
    removed: set[Hashable]
    was_copied: bool  # If so, the target itself has not seen the assignments yet.

    def apply(self, filler: Filler, module: str | None) -> None:
        old = objects.fields(self.target, module)
        values = old | {key: filler.build(x) for key, x in self.changed.items()}
        keys = dict.fromkeys([*self.keys, *old])
        new = {key: values[key] for key in keys if key in values and key not in self.removed}
        objects.write(self.target, old, new, may_refuse=self.was_copied)


class _Watch:
    """Finds what has changed in the objects since it was made. It lives inside the trace."""

    def __init__(self, own: Snapshot, originals: Any, copies: Any) -> None:
        self._own, self._before = own, Snapshot(own.module)
        self._before.entries |= own.entries
        self._before.add([copies])
        self._new: list[Any] = []  # The function made these objects, which are not rebuilt.
        self.cutter = Cutter(tracers.of_current_trace(), self._is_kept)
        self._originals: dict[int, Any] = {}
        self._pair(copies, originals)

    def _pair(self, copy: Any, original: Any) -> None:
        """Pairs copies with originals by field, as a pytree may wrap its children anew."""
        entries = self._before.entries
        is_unpaired = id(copy) not in self._own.entries and id(copy) not in self._originals
        is_alike = type(copy) is type(original) or (_is_array(copy) and _is_array(original))
        if is_unpaired and is_alike and id(copy) in entries:
            self._originals[id(copy)] = original
            self.cutter.substitute(copy, original)
            ours, theirs = entries[id(copy)][1], entries[id(original)][1]
            for key in ours.keys() & theirs.keys():
                self._pair(ours[key], theirs[key])

    def _is_kept(self, x: Any) -> bool:
        if id(x) in self._own.entries:
            return True
        if type(x) in (dict, list) or objects.contents(x) is None:
            self._new.append(x)
            return True
        return False

    def take_updates(self) -> list[_Update]:
        """Returns the updates, and restores the objects that hold tracers and are no copies."""
        updates, undone, lost = [], [], []
        for x, was, now in self._changes():
            keys = [key for key in now if was is None or key not in was or was[key] is not now[key]]
            changed = {key: self.cutter.template(now[key]) for key in keys}
            waiting = {key for key in changed if changed[key] is not now[key]}
            removed = (was or {}).keys() - now.keys()
            target = self._originals.get(id(x), x)
            update = _Update(target, list(now), changed, removed, was_copied=target is not x)
            if update.was_copied:
                updates.append(update)
            elif was is not None and id(x) not in self._own.entries:
                lost.append(type(x).__name__)
            elif waiting:
                updates.append(update)
                undone.append((x, now, now | dict.fromkeys(waiting) if was is None else was))
        for x, now, was in undone:
            objects.write(x, now, was)
        if lost:
            raise ValueError(
                f"accelerate cannot pass on an update of a {lost[0]} inside an argument, because "
                "that argument's class has other fields once JAX has flattened and rebuilt it. "
                "Return the new value instead."
            )
        return updates

    def _changes(self) -> Iterator[tuple[Any, Fields | None, Fields]]:
        """Yields each changed object with its old fields, if it has any, and its new ones."""
        for x, was in self._before.entries.values():
            if not objects.are_same(was, now := objects.fields(x, self._own.module)):
                yield x, was, now
        while self._new:
            x = self._new.pop()
            yield x, None, objects.fields(x, self._own.module)
