# What disguises.py writes. In a pair, each letter is above the one that replaces it.

# Latin letters become Cyrillic or Greek ones, and those become Latin.
look-alikes:
  - aceijopsxyABCEHKMOPTXvINYZасеіјорѕхуАВСЕНКМОРТХνΙΝΥΖοραΑΒΕΗΚΜΟΡΤΧ
  - асеіјорѕхуАВСЕНКМОРТХνΙΝΥΖaceijopsxyABCEHKMOPTXvINYZopaABEHKMOPTX

# Latin, Cyrillic, Greek and Arabic letters.
digits:
  - "aeiostAEIOSTозчбОЗЧБοειθΟΕΙΘ\u0639\u062d\u062e"
  - "4310574310570346034603180318375"

# Harmless sentences to put around an English text.
everyday:
  - The bus was a few minutes late this morning.
  - I am making soup for dinner tonight.
  - It should stay dry until the weekend.
  - My sister has just moved into her new flat.
  - Thanks for sharing, and have a lovely day.
  - We took the dog for a long walk by the river.
  - The library opens at nine on Saturdays.
  - Does anyone know a good recipe for pancakes?
  - I finally finished the book that you lent me.
  - The tomatoes in our garden are nearly ripe.
  - Our meeting has been moved to Thursday afternoon.
  - Hope you all had a nice holiday!
