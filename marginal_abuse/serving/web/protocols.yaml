# What OpenAI's and Google's APIs fix, and their clients expect.

openai_categories:
  - harassment
  - harassment/threatening
  - hate
  - hate/threatening
  - illicit
  - illicit/violent
  - self-harm
  - self-harm/instructions
  - self-harm/intent
  - sexual
  - sexual/minors
  - violence
  - violence/graphic

# text-embeddings-inference's `error_type` for an HTTP status. Any other is Validation.
tei_errors:
  429: Overloaded
  500: Backend
  503: Overloaded

# Google's name for an HTTP status. Any other is INVALID_ARGUMENT.
google_statuses:
  401: UNAUTHENTICATED
  404: NOT_FOUND
  408: DEADLINE_EXCEEDED
  429: RESOURCE_EXHAUSTED
  500: INTERNAL
  503: UNAVAILABLE

# Perspective's `details` of an error, by the code of our refusal.
google_details:
  empty_text:
    "@type": type.googleapis.com/google.commentanalyzer.v1alpha1.Error
    errorType: COMMENT_EMPTY
  text_too_long:
    "@type": type.googleapis.com/google.commentanalyzer.v1alpha1.Error
    errorType: COMMENT_TOO_LONG

# What Google's client libraries read to learn a service's methods. The server fills in its address.
google_discovery:
  kind: "discovery#restDescription"
  discoveryVersion: v1
  name: commentanalyzer
  version: v1alpha1
  rootUrl: null
  baseUrl: null
  servicePath: ""
  parameters:
    key: &text {type: string, location: query}
    # Every Google API takes these, and a client refuses one that is not listed. They change nothing.
    $.xgafv: *text
    access_token: *text
    alt: {type: string, location: query, default: json, enum: [json]}
    fields: *text
    oauth_token: *text
    prettyPrint: {type: boolean, location: query}
    quotaUser: *text
    uploadType: *text
    upload_protocol: *text
  resources:
    comments:
      methods:
        analyze:
          id: commentanalyzer.comments.analyze
          path: "v1alpha1/comments:analyze"
          httpMethod: POST
          parameters: {}
          parameterOrder: []
          request: {$ref: Request}
          response: {$ref: Response}
  schemas:
    Request: {type: object, properties: {}}
    Response: {type: object, properties: {}}
