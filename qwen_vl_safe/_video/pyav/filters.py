"""FFmpeg's filters, with a lifetime that does not depend on the garbage collector.

A filter graph starts threads, and joins them when it is freed. Recent PyAV keeps each graph in a
reference cycle, so the collector frees it, perhaps in a forked child. The threads do not exist
there, and the child waits for them for good. ``av.AudioResampler`` hides such a graph.
"""

from __future__ import annotations

import gc

import av
import av.filter

Filter = tuple[str, dict[str, str]]  # a name, and its options


class FilterChain:
    """Filters in a row, from a source to a sink. ``close`` frees them and ends their threads.

    No local variable holds the graph or a filter, since an error's traceback would keep it alive.
    """

    def __init__(self, *filters: Filter) -> None:
        self._graph = av.filter.Graph()
        try:
            if hasattr(self._graph, "threads"):  # older releases offer no choice
                self._graph.threads = 1
            self._graph.link_nodes(*[self._graph.add(name, **each) for name, each in filters])
            self._graph.configure()
        except BaseException:
            self.close()
            raise

    def filter(self, frame: av.AudioFrame | av.VideoFrame | None) -> list[av.frame.Frame]:
        """The frames that are ready after this one. None ends the input, and gives the rest."""
        self._graph.push(frame)
        ready: list[av.frame.Frame] = []
        while True:
            try:
                ready.append(self._graph.pull())
            except (av.BlockingIOError, av.EOFError):
                return ready

    def close(self) -> None:
        # PyAV has no call for this. The graph's lists of its filters are what closes the cycle.
        for held in gc.get_referents(self._graph):
            if isinstance(held, (dict, list)):
                held.clear()
        del self._graph
