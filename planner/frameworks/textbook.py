"""The ZeRO paper's accounting, around whichever kernels are named. No real code runs just so."""

from liverange.frameworks.base import Framework, Offers

FRAMEWORK = Framework("the textbook", offers=Offers(by_hand=()), kernels=None)
