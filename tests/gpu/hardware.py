import os

DEVICE = os.environ.get("LOADSTONE_TEST_DEVICE", "cpu")
ON_GPU = DEVICE != "cpu"
