"""Loads an external model, which was trained elsewhere, and checks that it is read rightly.

To read a model is to decide how its images are resized and normalised, and which class each logit
stands for. A wrong decision would give a false figure without any error.

Audits and teachers both come in through `load_checked`, in `entrance.py`. It takes these steps:

1. `loading` builds the model from a factory, or from the files of Hugging Face or timm.
2. `preprocessing` brings the images to the size that the model takes.
3. `logits` turns the model's output into logits, with a class name for each.
4. `checks` runs the model on a sample of the images. There, `assumptions` lists what is assumed
   about the model, `alternatives` tries other assumptions, `misreading` tests whether one of these
   is clearly more accurate, and `verdict` refuses the model or lets it pass.

Bare weights, as --checkpoint names them, become a network of our own. `checkpoint` reads them, and
gives them the same verdict.
"""

from wscat_jax.external.entrance import CheckedModel, NotAClassifier, Role, load_checked
from wscat_jax.external.loading import ExternalModel

__all__ = ["CheckedModel", "ExternalModel", "NotAClassifier", "Role", "load_checked"]
