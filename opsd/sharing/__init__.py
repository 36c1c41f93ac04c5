"""What a trained model needs to be published: its model card, and its upload to the Hugging Face hub.

Start at `card.py`. It takes its example code from `snippet.py`, and its settings from `public_settings.py`, which hides
what is private. `upload.py` talks to the hub.
"""

from opsd.sharing.card import ModelCard
from opsd.sharing.upload import HubRepository
