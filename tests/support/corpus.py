"""A folder of media in which a file is written only when it is first asked for."""

import tempfile
from pathlib import Path

from filelock import FileLock


class Corpus:
    """Calling it with a name gives that file's path. Several processes may share the folder."""

    def __init__(self, folder):
        self.folder = folder
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        self.truth = {}
        self._recipes = {}

    def add(self, name, recipe, **truth):
        """``recipe`` takes a path, and either writes the file there or returns its bytes."""
        self._recipes[name] = recipe
        self.truth[name] = truth

    def __call__(self, name):
        path = self.folder / name
        with FileLock(self.folder / ".locks" / name):
            if name in self._recipes and not path.exists():
                self._write(path)
        return str(path)

    def _write(self, path):
        # In a folder of its own, so that a recipe that fails leaves no half of a file to be found.
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            draft = Path(scratch) / path.name
            data = self._recipes[path.name](draft)
            if isinstance(data, bytes):
                draft.write_bytes(data)
            draft.rename(path)

    def bytes(self, name):
        return Path(self(name)).read_bytes()

    def named(self, kind):
        return [name for name, truth in self.truth.items() if truth["kind"] == kind]

    def write_all(self):
        """Returns the truth about each file."""
        for name in self.truth:
            self(name)
        return self.truth
