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
