"""The controls, in the order in which they see a request."""

from partywall.controls.padding.control import Padding
from partywall.controls.partition.control import Partition
from partywall.controls.shares.control import Shares
from partywall.controls.windows.control import Windows
from partywall.gateway.control import Control

CONTROLS: tuple[type[Control], ...] = (Windows, Partition, Padding, Shares)
