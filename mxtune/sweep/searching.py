"""The search's part of a sweep: launches that end in a candidate."""

import contextlib

from mxtune.runs.store import Store
from mxtune.search.survey import space_notes
from mxtune.sweep.launching import HeldHosts


def search_for_candidate(store: Store, hosts: HeldHosts) -> None:
    from mxtune.search.study import Search  # Optuna is slow to import, and a comparison does not need it

    history = [launch.observation() for launch in store.run.searched]
    with contextlib.closing(Search(store.run.problem(), store.run.path / "study.db", history)) as search:
        while len(store.run.searched) < store.run.sweep.search.launches and (changes := search.propose()) is not None:
            search.observe(hosts.launch("search", changes).observation())
        notes = (*space_notes(store.run.problem()), *search.notes())
        store.update(candidate=search.candidate(), search_findings=notes)
