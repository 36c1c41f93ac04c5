"""What a trained model needs to be published: its model card, and its upload to the hub. Start at `card.py`."""

from opsd.sharing.card import ModelCard
from opsd.sharing.upload import HubRepository
