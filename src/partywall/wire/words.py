"""Random text of known length. Each word is one token in the common tokenizers."""

import random

WORDS = """
able acid area army baby back ball band bank base bath bear beat bell belt best bill bird blue boat body
bone book born boss both bowl busy cake call calm camp card care case cash cell chat chip city club coal
coat code cold cook cool copy core cost crew crop dark data date deal deep desk diet door draw drop dust
duty east easy edge face fact fair fall farm fast fear feed file film fire firm fish five flat flow food
foot form four free fuel full fund game gate gear gift girl goal gold golf good gray hair half hall hand
hard head heat help hero high hill hold hole home hope host hour huge idea iron item join jump keep kind
king lady lake land lane last late lead left life lift line link list load loan lock long look love luck
mail main mark mass meal meat menu milk mind mode moon move name near neck news next nice nine nose note
open pack page pair park part path peak pick pink plan play plot pool port post pull pure push race rain
rank rare rate read rest rice rich ride ring rise risk road rock role roof room root rose rule safe salt
sand save seat seed ship shop side sign site size skin slow snow soft soil song star step suit tall tank
task team term test text time tiny tone tool tour town tree trip turn type unit view vote wall warm wave
week west wide wild wind wine wing wood word work yard year zero zone
""".split()


def random_text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))
