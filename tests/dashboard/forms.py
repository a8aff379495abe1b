"""What a user does with a form."""

from playwright.sync_api import expect

from testkit.client import chat_rows, jsonl


class FormDriver:
    def __init__(self, page, folder):
        self.page, self.folder = page, folder

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def place(self, label):
        """A field with its hint, its error and, for a file, its columns."""
        return self.page.locator(".place").filter(has=self.field(label)).last

    def error(self, label):
        return self.place(label).get_by_role("alert")

    def fill(self, texts):
        """By label. A choice is given by its title."""
        for label, text in texts.items():
            field = self.field(label)
            if not field.is_visible():
                self.page.get_by_text("More settings").click()
            is_choice = field.evaluate("field => field.tagName") == "SELECT"
            field.select_option(label=text) if is_choice else field.fill(text)

    def choose(self, content=None, name="data.jsonl", label="Training file"):
        (self.folder / name).write_bytes(content or jsonl(chat_rows(answer="1")))
        self.field(label).set_input_files(self.folder / name)

    def map_columns(self, columns, label="Training file"):
        for part, header in columns.items():
            self.place(label).get_by_role("combobox", name=part, exact=True).select_option(header)

    def press(self, button="Start training"):
        self.page.get_by_role("button", name=button).click()

    def start(self):
        """The new job's id."""
        self.press()
        expect(self.page.get_by_role("region", name="Overview")).to_be_visible()
        return self.page.url.rpartition("/")[2]
