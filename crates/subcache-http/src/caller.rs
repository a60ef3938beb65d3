use subcache::{Auth, Subject, Tenant};

/// Whom a request is from. Callers that are equal in tenant and [`Auth`] share responses.
#[derive(Clone, Debug)]
pub struct Caller {
    pub(crate) tenant: Option<Tenant>,
    pub(crate) auth: Option<Auth>,
    pub(crate) subjects: Vec<Subject>,
}

impl Caller {
    /// A caller whose responses are cached. `auth` must cover every credential that they
    /// depend on, cookies included.
    pub fn new(tenant: Option<Tenant>, auth: Auth) -> Self {
        Self { tenant, auth: Some(auth), subjects: Vec::new() }
    }

    /// A caller whose reads pass the cache by. Its writes still invalidate in its tenant.
    pub fn uncached(tenant: Option<Tenant>) -> Self {
        Self { tenant, auth: None, subjects: Vec::new() }
    }

    /// Ties the response to a subject, so that a bump invalidates it.
    ///
    /// That covers what is read inside the layer, not what middleware read before it.
    pub fn subject(mut self, subject: Subject) -> Self {
        self.subjects.push(subject);
        self
    }
}

/// A response extension that ties the response to subjects which only the handler knows.
#[derive(Clone, Debug)]
pub struct DependsOn(pub Vec<Subject>);
