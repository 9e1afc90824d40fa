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

# Words in a column's or a label's name that are no part of what a question is about. Nor are numbers,
# and words of one or two letters.
filler: >-
  (?x) ( label|vote|rating|answer|response|annotation|judge?ment|class|categor(y|ie)|decision|verdict
  | choice|option|result|outcome|output|target|value|score|grade|level|degree|scale|type|kind|tag|code
  | flag|status|question|task|field|col(umn)?|rater|annotator|worker|coder|judge|reviewer|labell?er
  | moderator|contributor|expert|human|crowd|user|comment|post|text|message|tweet|content|item|sentence
  | contain|include|suggestion|selection|check(box)?|radio|topic|reason|action ) s?
  | classes|classification|labell?ed|moderation|review|majority|final|gold|truth|ground|binary|bool
  | has|was|are|does|how|you|your|think|find|this|that|the|any|following|should|would|language

# Words that say that a text is bad, or how bad, but not in what way.
general: >-
  (?x) \w*toxi[ck]\w* | abus\w* | offen[cs]\w* | sever\w* | violat\w* | polic(y|ies) | rules? | harm(ful)?
  | (un|in|non)?(safe(ty)?|acceptable|appropriate|civil(ity)?) | rude(ness)? | bad | nasty | mean | off
  | problem(atic)? | objectionable | sensitive | sentiment | risky? | flagged | reported | moderated
  | (remov|delet|hid)(e|e?d|al) | (block|reject|accept|allow|check|select|tick)(ed)? | ban(ned)? | keep
  | yes|true|false|not|non|oui|sim|tak|positive|pos|negative|neg|present|other|okay|clean|normal
  | very|low|mild(ly)?|medium|moderate(ly)?|high(ly)?|strong(ly)?|extreme(ly)?|slight(ly)?|somewhat
  | agree|maybe|likely|probably|definitely|clearly|unsure

# Other names for what moderation APIs call `hate` and the like.
subjects:
  hate_speech: hate
  hatespeech: hate
  hateful: hate
  violent: violence
  selfharm: self_harm
  harassing: harassment
