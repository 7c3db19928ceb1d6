"""A dataset whose records are what a function makes of their indices."""


class Loads:
    def __init__(self, count, load):
        self.count, self.load = count, load

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)
