"""Tables in delimited text, spreadsheets, JSON and Parquet. `numeric` makes arrays of them."""
