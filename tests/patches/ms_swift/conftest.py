import os

# The Hub's libraries read this as they are imported, which the frameworks do before any fixture.
os.environ["HF_HUB_OFFLINE"] = "1"
