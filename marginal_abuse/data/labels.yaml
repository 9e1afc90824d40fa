# Words that have a fixed meaning as labels.

# What a spreadsheet shows for a formula that failed, in several languages. Such a cell is empty.
formula_errors: [
  "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#ERROR!", "#SPILL!", "#CALC!",
  "#NV", "#WERT!", "#BEZUG!", "#VALEUR!", "#NOM?", "#N/D", "#¡VALOR!", "#¡REF!",
]

# Other ways to write that there is no label.
missing: ["", na, n/a, <na>, nan, "null"]

# A config reads yes and on as true, so a setting cannot tell them apart.
synonyms: {"yes": "true", "on": "true", "no": "false", "off": "false"}

# Labels that are plainly binary, and their classes.
plain: {"0": "0", "1": "1", "false": "0", "true": "1"}

# Patterns for the words that commonly name the steps of a scale, lowest first.
scales:
  - - none|no|not.*|never|clean|safe
    - minimal|very low
    - low|mild|slight|minor|rarely|slightly.*
    - medium|moderate|sometimes|somewhat.*
    - high|strong|major|serious|often
    - severe|very (?!low).*|always
    - extreme.*|critical
  - [strongly disagree, disagree, neutral|neither.*, agree, strongly agree]

# A label by which a rater gives no verdict.
abstention: >-
  (?ix) \W+ | (un|not[\s_-])(sure|clear|certain|known|decided|rated|labell?ed|applicable)
  | skip(ped)? | maybe | idk | dk | tbd | abstain(ed)? | ambiguous
  | (i\s)?(can|do|don)\W?\s?(no)?t[\s_](tell|say|know|decide|judge)

# What to take from a label to leave the labels that it is akin to, as `very toxic` is to `toxic`.
qualifier: '(?i)[,;]|(?<=.)#(?=.)|^(?:very|highly|extremely|severe|severely|strongly|mild|mildly|slightly|somewhat)[\s_-]'

# What a question may be about. Several of the `abusive` subjects together are abuse in general.
subject: >-
  (?x) \b(?: (?P<abusive> (identity\ )?hate(\ ?speech|ful)? | identity\ attack | insult\w* | threat\w*
  | violen(t|ce) | profan\w+ | obscen\w+ | (rac|sex|able)is[tm] | misogyn\w+ | \w+phobi[ac] | antisemit\w+
  | sex(ual(ly)?)?\ (abuse|harassment|explicit) | sexual )
  | (spam|scam|phish|fraud|advert|promot|porn|suicid|terror|extremis|dox|groom|impersonat|sarcas)\w*
  | (ad|bot|drug|weapon|spoiler)s? | [dm]isinfo\w* | fake(\ news)? | self\ ?harm | child\ abuse | off\ ?topic
  | nsfw | nudity | csam | pii | illicit | gambling | clickbait | copyright )\b

# Other names for what moderation APIs call `hate` and the like.
subjects:
  hate_speech: hate
  hatespeech: hate
  hateful: hate
  violent: violence
  selfharm: self_harm

# Parts of words that mean abuse in general.
abuse: 'to(x|ks)i|tóxi|токси|abus|offen[cs]|harass|bull(y|ie)|personal attack|\brude|respect|civil|aggress|hostil|beleidig'

# Words that add nothing to a name. Nor do numbers, and words of one or two letters.
filler: >-
  (?x) (comment|post|text|message|tweet|content|item|sentence|contain|include|answer|response|choice) s?
  | has|was|are|does|how|you|your|think|find|this|that|the|any|following|should|would|language
  | yes|true|oui|sim|tak|positive|pos|present | (check|select|tick)(ed)?
  | very|low|medium|high(ly)? | (mild|moderate|strong|extreme|slight|severe)(ly)? | somewhat
  | agree|maybe|likely|probably|definitely|clearly|unsure

# Words which show that a name says who judged a text, or how bad it is, but not in what way.
general: >-
  (?x) ( label\w*|vote|rating|annotat\w+|judge\w*|judgment|class\w*|categor\w+|decision|verdict|predict\w*
  | option|result|outcome|output|target|value|score|grade|level|degree|scale|type|kind|tag|code|flag\w*
  | status|question|(sub)?task|field|col(umn)?|rater|worker|coder|review\w*|mod(erat\w+)?|contributor
  | expert|human|crowd|user|suggestion|selection|checkbox|radio|topic|reason|action\w*|guideline|rule ) s?
  | majority|consensus|final|overall|manual|gold|truth|binary|bool|gpt|llm|hof|off
  | eti(quet|chett)\w+|étiquette|etykieta|rótulo|bewertung|k?lasse|clase|kategori\w*|метка|класс|оценка
  | severity | violat\w* | breach | polic(y|ies) | harm(ful)? | (un|in|non)?(safe(ty)?|acceptable|appropriate)
  | bad | nasty | mean | problem(atic)? | objectionable | sensitive | sentiment | risky? | report(ed)?
  | (remov|delet|hid|escalat|approv)(e|e?d|al|den) | (block|reject|accept|allow|warn)(ed)? | ban(ned)?
  | take(down)? | keep | false|not|non|negative|neg|other|okay|clean|normal
