# The words of the simulator's invented posts. They are drawn by position, so a change to any list,
# or to its order, changes the data that a seed gives.

topics: &subjects  # what a post is about, and the topic of that
  the match: sport
  that penalty: sport
  the new coach: sport
  the final score: sport
  the season: sport
  this recipe: food
  the new bakery: food
  that soup: food
  the lunch menu: food
  the market: food
  the night train: travel
  that hotel: travel
  the ferry: travel
  the timetable: travel
  the coast road: travel
  the council plan: town
  the new bridge: town
  that car park: town
  the library: town
  the fair: town

phrases:  # a phrase takes one choice from each of its rows
  mention:
    - ["@user"]
  lead:
    - [about, just saw, still thinking about, read your post on, as for, back to]
  subject:
    - *subjects
  group:
    - [cyclists, gardeners, students, tourists]
  rude:
    - [you are, you sound like, what, only, such]
    - [a hopeless, a pathetic, a useless, a clueless, a stupid]
    - [fool, clown, idiot, loser]
  borderline:
    - [you are, you sound, that is, this seems, honestly]
    - [a bit, rather, kind of, pretty]
    - [silly, odd, naive, lazy, dull]
  kind:
    - [you are, you sound like, what, clearly, such]
    - [a helpful, a lovely, a thoughtful, a cheerful, a patient]
    - [friend, neighbour, host, guide]
  stop:
    - [".", "!", "..."]
  aside:
    - [i, we, my sister, the whole street, somebody at work]
    - [heard about it, talked it over, looked it up, went there, wrote it down]
    - [today., last night., on monday., in the rain., after dinner., twice.]

targets: [general, person, together]  # the classes of the question `target`

cues:  # for each further question, the words that give away each answer but the first
  severity: [tsk, ugh, shame, disgraceful, outrageous, unforgivable]
  target: [hey you, all of them]
  spam: [buy now]
  threat: [watch out]
  gossip: [rumour has it]
  boast: [nobody beats me]
  spoiler: [the butler did it]
  begging: [spare a coin]
  sarcasm: [yeah right]
  doxxing: [here is the address]
  off_topic: [by the way]
