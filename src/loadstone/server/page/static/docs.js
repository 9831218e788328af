// The reference page, drawn from the server's OpenAPI description.
import { request } from "./api.js";
import { byId, element, problem } from "./dom.js";
import { inline } from "./inline.js";

const nameOf = (reference) => reference.split("/").at(-1);
const prose = (text) => (text ? element("p", {}, ...inline(text.replace(/\s+/g, " "))) : "");
const joined = (lists, word) => lists.flatMap((list, i) => (i ? [word, ...list] : list));

/** A null is the same as no value, so it is not shown. */
function typeOf(schema) {
  const forms = (schema.anyOf ?? schema.oneOf)?.filter(({ type }) => type !== "null");
  if (forms) return joined(forms.map(typeOf), " | ");
  if (schema.$ref) return [element("a", { href: `#type-${nameOf(schema.$ref)}` }, nameOf(schema.$ref))];
  if (schema.enum || "const" in schema)
    return [(schema.enum ?? [schema.const]).map((each) => JSON.stringify(each)).join(" | ")];
  if (schema.type === "array") return ["[", ...typeOf(schema.items ?? {}), "]"];
  return [schema.type ?? "any"];
}

function fieldTable({ properties = {}, required = [] }) {
  const rows = Object.entries(properties)
    .sort(([a], [b]) => required.includes(b) - required.includes(a) || a.localeCompare(b))
    .map(([name, field]) => {
      const usual = field.default === undefined || field.default === null ? "" : JSON.stringify(field.default);
      const cells = [
        [element("code", {}, name), prose(field.description)],
        typeOf(field),
        [required.includes(name) ? element("b", {}, "required") : usual],
      ];
      return element("tr", {}, ...cells.map((cell) => element("td", {}, ...cell)));
    });
  if (!rows.length) return "";
  const head = element("tr", {}, ...["Field", "Type", "Default"].map((title) => element("th", {}, title)));
  return element(
    "div",
    { class: "table", tabindex: 0 },
    element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows)),
  );
}

function route({ method, path, description, parameters = [], bodies }, schemas) {
  const summary = element(
    "summary",
    {},
    element("span", { class: `method ${method}` }, method.toUpperCase()),
    element("code", {}, path),
    prose(description),
  );
  const inUrl = fieldTable({
    properties: Object.fromEntries(parameters.map(({ name, schema }) => [name, schema])),
    required: parameters.filter(({ required }) => required).map(({ name }) => name),
  });
  const forms = bodies.flatMap((name, i) => [
    element("h3", {}, i ? "Or this JSON body" : "JSON body"),
    fieldTable(schemas[name]),
  ]);
  const parts = [...(inUrl ? [element("h3", {}, "In the URL"), inUrl] : []), ...forms];
  return element("details", {}, summary, ...(parts.length ? parts : [element("h3", {}, "No fields")]));
}

function addSection(title, entries) {
  const id = title.replace(/\W+/g, "-").toLowerCase();
  byId("contents").append(element("a", { href: `#${id}` }, title));
  byId("reference").append(element("section", { id }, element("h2", {}, title), element("div", {}, ...entries)));
}

function show({ info, paths, components, security }) {
  const schemas = components?.schemas ?? {};
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => {
      const body = operation.requestBody?.content["application/json"].schema;
      return {
        path,
        method,
        ...operation,
        bodies: (body?.anyOf ?? (body ? [body] : [])).map(({ $ref }) => nameOf($ref)),
      };
    }),
  );
  const key = security ? " Send the key as `Authorization: Bearer KEY`." : "";
  byId("about").before(prose(`Version ${info.version}. ${info.description}${key}`));
  for (const [title, group] of Map.groupBy(routes, ({ tags }) => tags?.[0] ?? "Other")) {
    addSection(
      title,
      group.map((each) => route(each, schemas)),
    );
  }
  const inFields = JSON.stringify(schemas);
  const types = Object.entries(schemas).filter(([name]) => inFields.includes(`/schemas/${name}"`));
  // A link to the inside of a <details> opens it.
  const entry = ([name, schema]) =>
    element(
      "details",
      {},
      element("summary", {}, element("code", {}, name)),
      element("div", { id: `type-${name}` }, fieldTable(schema) || element("p", {}, ...typeOf(schema))),
    );
  if (types.length) addSection("Types", types.map(entry));
}

try {
  show(await (await request("openapi.json")).json());
} catch (error) {
  byId("about").before(problem(error.message));
}
