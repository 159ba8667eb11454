"""A user's classes, with the type hints that a command line needs."""

from tests.helpers import Data, Project


class Net(Project):
    def __init__(self, lr: float = 0.02):
        super().__init__(lr=lr)


class Rows(Data):
    def __init__(self):
        super().__init__()
