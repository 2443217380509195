"""Reducers for libraries whose own pickling leaves out what a notebook goes on using."""

from __future__ import annotations

import importlib
import itertools
import sys
from typing import Any

from .base import Call, Reduction, Refused, blank, context, copied, reduces, refuse, refuse_in_fork, same, set_state

_SQL_PERMISSIONS = {
    "allow_file_reads": "select * from read_csv('/dev/null/none')",
    "allow_file_writes": "copy (select 1) to '/dev/null/none.csv'",
}

refuse("a Ray actor handle", "ray", "ActorHandle", "ClientActorHandle")
refuse("a Ray placement group", "ray", "PlacementGroup")
refuse("a Ray generator", "ray", "ObjectRefGenerator")


@reduces("ray", "ObjectRef")
def _object_reference(reference: Any) -> Reduction:
    refuse_in_fork("a Ray object reference")
    ray = sys.modules["ray"]
    if not ray.is_initialized() or not ray.wait([reference], timeout=0, fetch_local=False)[0]:
        raise Refused("it is or holds a Ray object reference that is not ready")
    try:
        return put, (ray.get(reference, timeout=60),)
    except ray.exceptions.RayTaskError as error:
        return put, (ray.exceptions.RayTaskError(error.function_name, error.traceback_str, error.cause),)


@reduces("traitlets", "HasTraits")
def _has_traits(obj: Any) -> Reduction:
    """Its own state leaves out the observers. A widget's comm keeps its id, so the notebook notices nothing."""
    return copied(obj)


@reduces("IPython", "ScriptMagics")
def _script_magics(magics: Any) -> Reduction:
    """`%%bash` leaves an idle event loop, and makes another when it finds none."""
    state = copied(magics, _event_loop_finalizer=None)
    state[2]["_trait_values"] = {**magics._trait_values, "event_loop": None}
    return state


@reduces("plotly", "BaseFigure")
def _chart(figure: Any) -> Reduction:
    """Its own state is only what is drawn."""
    state = {name: value for name, value in vars(figure).items() if name in ("_config", "_px_trendlines")}
    return *figure.__reduce__()[:2], state, None, None, set_state


@reduces("matplotlib", "Figure")
def _figure(figure: Any) -> Reduction:
    """Its own state leaves out the canvas, and loading it would show the figure again."""
    return copied(figure)


@reduces("matplotlib", "Artist")
def _artist(artist: Any) -> Reduction | None:
    """Its own state leaves out the callback by which a change marks its figure for drawing again."""
    if not (callback := vars(artist).get("stale_callback")) or type(artist).__reduce__ is not object.__reduce__:
        return None
    return blank, (type(artist),), artist.__getstate__() | {"stale_callback": callback}


@reduces("astropy", "WCS")
def _world_coordinates(wcs: Any) -> Reduction:
    raise Refused("it is or holds an astropy WCS, whose numbers would come back rounded", wcs.__reduce__())


@reduces("matplotlib", "CallbackRegistry")
def _callbacks(registry: Any) -> Reduction:
    """Its own state leaves out most callbacks, such as the one by which a colorbar follows its image."""
    whole = blank(type(registry))
    every = {number for callbacks in registry.callbacks.values() for number, proxy in callbacks.items() if proxy()}
    following = next(registry._cid_gen)
    registry._cid_gen = itertools.count(following)
    vars(whole).update(vars(registry), _pickled_cids=every, _cid_gen=itertools.count(following))
    return blank, (type(registry),), whole.__getstate__() | {"_pickled_cids": registry._pickled_cids}


@reduces("polars", "SQLContext")
def _sql_context(sql: Any) -> Reduction:
    if getattr(sql, "_catalogs", None):
        raise Refused("it is or holds a polars SQLContext with a catalog")
    options = {}
    for option, query in _SQL_PERMISSIONS.items():
        try:
            sql._ctxt.execute(query)  # which only makes a plan
        except Exception as error:
            if "is disabled" in str(error):
                options[option] = False
    tables = {
        name: sql.execute('select * from "{}"'.format(name.replace('"', '""')), eager=False) for name in sql.tables()
    }
    return copied(sql, _ctxt=Call(sql_engine, tables, options))


@reduces("bs4", "PageElement")
def _element(element: Any) -> Reduction:
    """A soup's own state is its text, which would part it from the tags that variables hold.

    The root carries the attributes of all its elements, since they form a chain that is too long to recurse along.
    """
    make = (str.__new__, (type(element), str(element))) if isinstance(element, str) else (blank, (type(element),))
    if parents := list(element.parents):
        return *make, parents[-1], None, None, same
    states = [(one, dict(vars(one))) for one in (element, *(() if isinstance(element, str) else element.descendants))]
    if (builder := states[0][1].get("builder")) and not builder.picklable:
        states[0][1]["builder"] = Call(type(builder))
    return *make, states, None, None, fill_elements


# Snapshots name the functions below.


def sql_engine(tables: dict[str, Any], options: dict[str, bool]) -> Any:
    return importlib.import_module("polars").SQLContext(tables, **options)._ctxt


def fill_elements(root: Any, states: list[tuple[Any, dict[str, Any]]]) -> None:
    for element, state in states:
        set_state(element, state)


def put(value: Any) -> Any:
    return None if context.is_trial else importlib.import_module("ray").put(value)
