"""The manual lists the families and forms that are tested, and no others."""

from pathlib import Path

from models.families import FAMILIES, FORMS, USUAL_FORMS

PAGE = Path(__file__).parents[2] / "docs" / "supported-models.md"


def table(*rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines) + "\n"


def families_table():
    def forms(names):
        if not set(USUAL_FORMS) <= set(names):
            return "only " + ", ".join(names)
        return ", ".join(["usual", *(name for name in names if name not in USUAL_FORMS)])

    rows = [(x.title, x.brings or "nothing", forms(x.forms)) for x in FAMILIES.values()]
    return table(("Family", "Has, beside a Llama's layers", "Tested forms"), *rows)


def forms_table():
    def options(form):
        extra = f" --extra_options {form.options}" if form.options else ""
        return f"`-p {form.precision} -e {form.provider}{extra}`"

    rows = [(name + " (usual)" * (name in USUAL_FORMS), options(x)) for name, x in FORMS.items()]
    return table(("Form", "The builder's options"), *rows)


def test_the_tables_are_those_of_the_tests():
    for expected in families_table(), forms_table():
        assert expected in PAGE.read_text("utf-8"), f"The table should be:{expected}"
