"""vLLM's LLaVA imports Pixtral's image processor, which it does not use, and which needs a torchvision for CPUs."""

import sys
from unittest.mock import MagicMock

sys.modules["transformers.models.pixtral.image_processing_pixtral"] = MagicMock()
