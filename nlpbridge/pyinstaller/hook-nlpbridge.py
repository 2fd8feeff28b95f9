"""Native routines are translated from their source, so a frozen application keeps the `.py` files too."""

module_collection_mode = "pyz+py"
