import json

from tests.forked import mcore_gradfix_command


def selftest(*arguments, exit_code=0):
    return json.loads(mcore_gradfix_command("selftest", "--json", *arguments, exit_code=exit_code))


def verdicts(report):
    return {each["case"]: each["verdict"] for each in report["cases"]}
