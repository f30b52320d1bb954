import pytest


@pytest.fixture
def source(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def patient(source):
    from tools.convert.test_convert_dicom import Patient  # it needs pydicom, which other tests here do not

    return Patient(source / "a")
