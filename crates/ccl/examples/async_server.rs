//! A session behind an async server: each connection is a task on one thread, which awaits the
//! workers without blocking the others.
//!
//! `cargo run -p ccl-runtime --example async_server` answers three clients of its own.

use std::sync::Arc;

use ccl::{Backend, Error, ReduceOp, Remote, Result, Session, Task};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

const WORDS: &str =
    "one program runs on one or many devices and one controller drives many workers";

/// Each worker keeps its share of the words.
static LOAD: Task<String, Vec<String>> = Task::keeping("load", |worker, text| {
    let share = text.split(' ').skip(worker.rank()).step_by(worker.world().world_size());
    Ok(share.map(str::to_owned).collect())
});

static COUNT: Task<String, u64, &Vec<String>> =
    Task::with_worker("count", |worker, (words, word)| {
        if word.is_empty() {
            return Err(Error::invalid("send a word"));
        }
        let mut count = [words.iter().filter(|&other| *other == word).count() as u64];
        worker.world().all_reduce(&mut count, ReduceOp::Sum)?;
        Ok(count[0])
    });

struct Engine {
    words: Remote<Vec<String>>,
    session: Session,
}

/// Answers each line with how often that word occurs. An error costs only its own request.
async fn serve(engine: Arc<Engine>, mut client: TcpStream) -> Result<()> {
    let (requests, mut replies) = client.split();
    let mut lines = BufReader::new(requests).lines();
    while let Some(word) = lines.next_line().await? {
        let count = engine.session.call(&COUNT, (&engine.words, word))?.fetch_async(0).await;
        let reply = count.map_or_else(|error| format!("{error}\n"), |count| format!("{count}\n"));
        replies.write_all(reply.as_bytes()).await?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let session = ccl::launch().backend(Backend::cpu()).workers(2).session()?;
    let engine = Arc::new(Engine { words: session.call(&LOAD, WORDS.to_owned())?, session });
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serve(engine.clone(), client));
            }
        });
        let mut clients = Vec::new();
        for word in ["one", "", "many"] {
            let mut client = TcpStream::connect(address).await?;
            client.write_all(format!("{word}\n").as_bytes()).await?;
            clients.push((word, BufReader::new(client).lines()));
        }
        for (word, mut replies) in clients {
            println!("{word:?}: {}", replies.next_line().await?.unwrap_or_default());
        }
        Ok(())
    })
}
