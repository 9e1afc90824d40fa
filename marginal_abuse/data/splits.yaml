# The ways in which a time column may write a date, in the order in which they are tried.

unambiguous: [
  "%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S%.f",
  "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p",
  "%Y/%m/%d", "%Y/%m/%d %H:%M", "%Y/%m/%d %H:%M:%S%.f",
  "%Y/%m/%d %I:%M %p", "%Y/%m/%d %I:%M:%S %p",
  "%Y-%m-%d %H:%M:%S%.f%#z", "%Y-%m-%d %H:%M%#z", "%a %b %d %H:%M:%S %z %Y", "%Y-%m",
]
day_first: [
  "%d/%m/%Y", "%d/%m/%Y %H:%M", "%d/%m/%Y %H:%M:%S%.f",
  "%d/%m/%Y %I:%M %p", "%d/%m/%Y %I:%M:%S %p",
  "%d.%m.%Y", "%d.%m.%Y %H:%M", "%d.%m.%Y %H:%M:%S%.f",
  "%d.%m.%Y %I:%M %p", "%d.%m.%Y %I:%M:%S %p",
  "%d-%m-%Y", "%d-%m-%Y %H:%M", "%d-%m-%Y %H:%M:%S%.f",
  "%d-%m-%Y %I:%M %p", "%d-%m-%Y %I:%M:%S %p",
]
month_first: [
  "%m/%d/%Y", "%m/%d/%Y %H:%M", "%m/%d/%Y %H:%M:%S%.f",
  "%m/%d/%Y %I:%M %p", "%m/%d/%Y %I:%M:%S %p",
  "%m-%d-%Y", "%m-%d-%Y %H:%M", "%m-%d-%Y %H:%M:%S%.f",
  "%m-%d-%Y %I:%M %p", "%m-%d-%Y %I:%M:%S %p",
]

# The names of time zones, and their offsets.
zones: {" UTC": " +0000", " GMT": " +0000", " PST": " -0800", " PDT": " -0700"}
