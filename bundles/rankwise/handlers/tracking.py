class Tracker:
    def attach(self, trainer: object) -> None:
        pass
