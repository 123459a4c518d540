"""Files to records. `Reader.records` in reader.py takes a file through three steps:

    decoding.py                    its bytes -> text
    csv.py, json.py, parquet.py    text or bytes -> rows, each a dictionary (text.py gives pieces of one document)
    records.py                     a row -> a Record: a text, a conversation or token ids

examples.py, turns.py and tool_calls.py read a conversation, pairs.py two, and token_ids.py ids. field_names.py lists
the names of the fields, fields.py reads their values, and unused.py refuses those that would be lost.
faults.py has BadRecord, which any step may give, and the tally of what was left out.
"""
