//! The OpenAPI description, made from the types that the handlers read and write.

use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{EXTEND, Failure, RECEIVE, SEND, SETTLE, api::*};

pub fn document() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|all| all.definitions_path = "/components/schemas".into());
    let schemas = &mut settings.into_generator();
    json!({
        "openapi": "3.1.0",
        "info": {"title": "OrderlyMQ", "version": env!("CARGO_PKG_VERSION")},
        "paths": {
            SEND: call::<SendRequest, SendReply>(schemas, "send", "topic", "Store messages, each in its key's queue"),
            RECEIVE: call::<ReceiveRequest, ReceiveReply>(schemas, "receive", "group", "Wait for messages"),
            SETTLE: call::<SettleRequest, Empty>(schemas, "settle", "group", "Report what became of messages"),
            EXTEND: call::<ExtendRequest, Empty>(schemas, "extend", "group", "Hold a message for longer"),
        },
        "security": [{"token": []}, {}],
        "components": {
            "schemas": schemas.take_definitions(true),
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "bearerFormat": "ACCESS_KEY:SECRET_KEY"},
            },
        },
    })
}

fn call<Request: JsonSchema, Reply: JsonSchema>(
    schemas: &mut SchemaGenerator,
    name: &str,
    parameter: &str,
    summary: &str,
) -> Value {
    let content = |schema| json!({"application/json": {"schema": schema}});
    json!({"post": {
        "operationId": name,
        "summary": summary,
        "parameters": [{"name": parameter, "in": "path", "required": true, "schema": {"type": "string"}}],
        "requestBody": {"required": true, "content": content(schemas.subschema_for::<Request>())},
        "responses": {
            "200": {"description": "Done, and durable.", "content": content(schemas.subschema_for::<Reply>())},
            "default": {"description": "Failed.", "content": content(schemas.subschema_for::<Failure>())},
        },
    }})
}
