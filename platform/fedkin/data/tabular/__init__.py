"""Tables, from a user's file to a model's inputs.

1. `containers` reads a file of any format as a `Sheet`, whose columns are `Cells` as saved.
2. `column_kinds` decides whether each column holds numbers, dates or categories: its `Field`.
3. `schema` parses the cells into a `Column`. `outcomes` and `names` do the same for the labels,
   and for the columns that name clients, groups and parts of the split.
4. `survey`, `disagreements`, `leaks` and `duplicates` look for mistakes in the data.
5. `preprocessing` is fitted on the training rows, and encodes columns as a model's inputs.
"""
