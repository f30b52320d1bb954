class Reporter:
    def __init__(self, validator: object) -> None:
        self.validator = validator

    def attach(self, trainer: object) -> None:
        pass
