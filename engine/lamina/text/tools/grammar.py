"""The grammar of a whole reply."""

from lamina.errors import LaminaError
from lamina.text.constraints.guidance import literal
from lamina.text.tools.formats import ID, CallFormat, pieces
from lamina.text.tools.plan import Plan, Start
from lamina.text.tools.rules import ANY, SLACK, SPACE, Rules, either


class ReplyGrammar:
    """`answer` is the user's own grammar. `stop` is a token that may follow the calls."""

    def __init__(self, plan: Plan, answer: str | None, may_reason: bool, stop: str) -> None:
        self._plan, self._answer, self._may_reason, self._stop = plan, answer, may_reason, stop
        self._rules = Rules(plan.markers)

    def lark(self) -> str:
        plan, rules, reasoning = self._plan, self._rules, self._plan.reasoning
        ways = []
        if plan.start is not Start.IN_REASONING:
            ways.append(self._body(margin=""))
        if reasoning and (
            plan.start is Start.IN_REASONING or (plan.start is Start.FRESH and self._may_reason)
        ):
            opening = rules.then(SLACK, reasoning.open) if plan.start is Start.FRESH else ""
            thought = f"{rules.until(reasoning.close)} {rules.marker(reasoning.next_message)}"
            ways.append(f"{opening} {thought} {self._body(margin=SLACK)}")
        return rules.grammar(either(ways))

    def _body(self, margin: str) -> str:
        """The answer or the calls. `margin` is the whitespace that may come before the user's grammar."""
        plan, rules, form = self._plan, self._rules, self._plan.calls
        messages = plan.messages if plan.start is not Start.IN_ANSWER else None
        text, ways = self._text(), []
        if not plan.toolbox.required:
            header = self._pattern(pieces(messages.answer)) if messages else ""
            answer = rules.rule(f"%lark {{\n{self._answer}\n}}") if self._answer else rules.lexeme(text)
            ways.append(f"{header or margin * bool(self._answer)} {answer}")
        if form and plan.toolbox.schemas and not (form.header and plan.start is Start.IN_ANSWER):
            if form.header and not messages and self._answer and not plan.toolbox.required:
                raise LaminaError(
                    "in this model's format a call is bare JSON, which cannot be told from an answer that is"
                    " constrained; set tool_choice to none or required"
                )
            may_remark = not (plan.toolbox.required or self._answer)
            calls = self._calls(form, text if may_remark and not form.header else SLACK)
            ways.append(calls)
            if messages and may_remark:
                remark = f"{rules.marker(messages.preamble)} {rules.until(messages.close)}"
                ways.append(f"{remark} {rules.marker(messages.next_message)} {calls}")
        if not ways:
            raise LaminaError(
                "tool_choice demands a call, but in this model's format none can follow a prefill"
            )
        return rules.rule(either(ways))

    def _text(self) -> str:
        """Text that opens nothing."""
        plan = self._plan
        text = self._rules.without(ANY, plan.text_endings)
        if plan.start is Start.IN_ANSWER or plan.messages:
            return text
        openers = plan.calls.openers if plan.calls and plan.calls.header else []
        openers += [plan.reasoning.open] if plan.reasoning else []
        return self._rules.without(text, openers, after=f"/{SPACE}*/")

    def _calls(self, form: CallFormat, before: str) -> str:
        rules = self._rules
        if form.begin:
            first = f"{self._opened(before, form.begin)} {self._call(form, SLACK)}"
        else:
            first = self._call(form, before)
        more = ""
        if self._plan.toolbox.parallel and not form.header:
            more = f"({rules.marker(form.separator)} {self._call(form, SLACK)})*"
        end = rules.then(SLACK, form.end) if form.end else ""
        stop = f"({rules.then(SLACK, self._stop)})?" if self._stop else ""
        return rules.rule(f"{first} {more} {end} {SLACK} {stop}")

    def _call(self, form: CallFormat, before: str) -> str:
        ways = []
        for pattern in form.calls:
            head, tail = pattern.split("$name")
            named = (
                f"{literal(name)} {self._pattern(pieces(tail), self._arguments(form, name))}"
                for name in self._plan.toolbox.schemas
            )
            ways.append(f"{self._opened(before, head)} {self._rules.rule(either(named))}")
        return self._rules.rule(either(ways))

    def _arguments(self, form: CallFormat, name: str) -> str:
        schema = self._plan.toolbox.schemas[name]

        def rule() -> str:
            try:
                return form.notation.rule(schema, self._rules)
            except LaminaError as error:
                raise LaminaError(f"tools: the parameters of the tool {name}: {error}") from None
            except RecursionError:
                raise LaminaError(f"tools: the parameters of the tool {name} are nested too deeply") from None

        return self._rules.recursive_rule(f"arguments of {name}", rule)

    def _opened(self, before: str, pattern: str) -> str:
        opener, *rest = pieces(pattern)
        return f"{self._rules.then(before, opener)} {self._pattern(tuple(rest))}"

    def _pattern(self, parts: tuple[str, ...], arguments: str = "") -> str:
        holes = {"~": SLACK, "$id": f"/{ID}/", "$arguments": arguments}
        return " ".join(
            f"({self._pattern(pieces(part[1:-1]))})?"
            if part[0] == "("
            else holes.get(part) or self._rules.marker(part)
            for part in parts
        )
