# SHIM
# ruff: noqa
from marginal_abuse.data.readers.files import read_table as read_table  # SHIM
from marginal_abuse.data.readers.files import item_column as item_column  # SHIM
from marginal_abuse.data.readers.files import input_files as input_files  # SHIM
from marginal_abuse.data.readers.files import is_missing as is_missing  # SHIM
from marginal_abuse.data.readers.files import naming as naming  # SHIM
